"""Supervise worker processes: pass on their messages, and notice when one dies or hangs.

All the work happens inside `poll`, on the caller's thread, and never waits for a single worker.
What a worker does, and whether it is restarted, is up to the `Owner`.
"""

from __future__ import annotations

import logging
import math
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from outpace.processes import faults
from outpace.processes.transport import Process, Transport
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock

_REAPING_THREADS = 32

log = logging.getLogger("outpace")


class Exit(NamedTuple):
    status: int
    fault: Fault  # What the worker reported, or else what its exit status says.


@dataclass(eq=False, kw_only=True)
class Worker:
    """A job that one process after another does. Owners subclass it to add their own state."""

    process: Process | None = None
    last_heard: float = 0.0
    exit: Future[Exit] | None = None  # Set from `stop` until `on_exit`.
    exit_due: float = 0.0  # `on_exit` is not called before this time.


W = TypeVar("W", bound=Worker)
W_contra = TypeVar("W_contra", bound=Worker, contravariant=True)


class Owner(Protocol[W_contra]):
    def on_message(self, worker: W_contra, kind: int, payload: bytes) -> None: ...

    def time_limit(self, worker: W_contra) -> float:
        """The seconds of silence after which the worker is hung. Infinite if it is idle."""

    def on_stop(self, worker: W_contra, fault: Fault | None) -> float:
        """Called as soon as the process is lost or stopped. Return the delay before `on_exit`."""

    def on_exit(self, worker: W_contra, exit: Exit) -> None:
        """Called when the process and its children are gone. It may `start` the worker again."""


class Supervisor(Generic[W]):
    def __init__(self, transport: Transport, owner: Owner[W], clock: AwakeClock) -> None:
        self.workers: list[W] = []  # The owner may add workers, and remove stopped ones.
        self._transport = transport
        self._owner = owner
        self._clock = clock
        self._checked_at = 0.0
        self._logged_topics: set[str | None] = set()
        self._reaping = ThreadPoolExecutor(_REAPING_THREADS, "outpace-reaper")

    def start(self, worker: W) -> None:
        worker.process = self._transport.start(worker)
        worker.exit = None
        self.restart_timer(worker)

    def send(self, worker: W, kind: int, payload: bytes = b"") -> None:
        """A message to a worker that has no process is dropped."""
        if worker.process:
            worker.process.send(kind, payload)

    def restart_timer(self, worker: W) -> None:
        worker.last_heard = self._clock.read()

    def stop(self, worker: W, fault: Fault | None = None) -> None:
        """Disconnect the worker's process now, and end it in the background."""
        process, worker.process = worker.process, None
        assert process is not None
        self._transport.disconnect(process)
        worker.exit = self._reaping.submit(self._reap, process, fault)
        worker.exit_due = math.inf  # In case the owner raises.
        delay = self._owner.on_stop(worker, fault)
        worker.exit_due = self._clock.read() + delay

    def poll(self, deadline: float = math.inf) -> None:
        """Handle what the workers have sent. It waits for one tick of the clock at most."""
        tick = self._clock.tick
        senders = self._transport.wait(max(0.0, min(deadline - perf_counter(), tick)))
        now = self._clock.read()
        for worker in senders:
            self._receive(worker, now)
        if now - self._checked_at >= tick / 2:
            self._checked_at = now
            for worker in list(self.workers):
                self._check_health(worker, now)

    def close(self) -> None:
        try:
            self._reaping.shutdown()
        finally:
            self._transport.close()

    def _receive(self, worker: W, now: float) -> bool:
        """Returns whether there were any messages."""
        if worker.process is None:
            return False
        worker.last_heard = now
        messages = worker.process.receive()
        if messages is None:
            self.stop(worker)
            return False
        for kind, payload in messages:
            if kind == protocol.FAULT:
                self.stop(worker, pickle.loads(payload))
            elif kind == protocol.LOG:
                self._log_once(*pickle.loads(payload))
            else:
                self._owner.on_message(worker, kind, payload)
            if worker.process is None:
                break
        return bool(messages)

    def _check_health(self, worker: W, now: float) -> None:
        if worker.process is None:
            if worker.exit and worker.exit.done() and now >= worker.exit_due:
                exit, worker.exit = worker.exit.result(), None
                self._owner.on_exit(worker, exit)
        elif worker.process.status is not None:
            while self._receive(worker, now):  # Its last message may give the cause.
                pass
            if worker.process:  # A process that it forked is holding its socket open.
                self.stop(worker)
        elif (limit := self._owner.time_limit(worker)) == math.inf:
            worker.last_heard = now
        elif now - worker.last_heard > limit:
            self.stop(worker, Fault(Fault.HUNG, protocol.overdue(limit)))

    def _reap(self, process: Process, fault: Fault | None) -> Exit:
        is_hung = fault is not None and fault.kind == Fault.HUNG
        status, stack = self._transport.reap(process, is_hung)
        return Exit(status, faults.with_exit_status(fault, status, stack))

    def _log_once(self, topic: str | None, message: str) -> None:
        if topic is None or topic not in self._logged_topics:
            self._logged_topics.add(topic)
            log.warning("%s", message)


def ask_once(transport: Transport, question: bytes, time_limit: float = math.inf) -> Any:
    """Send a PROBE to a new worker, and return its ANSWER or its Fault. Closes the transport."""
    owner = _OneQuestion(time_limit)
    with closing(Supervisor(transport, owner, AwakeClock(time_limit))) as supervisor:
        supervisor.workers.append(worker := Worker())
        supervisor.start(worker)
        supervisor.send(worker, protocol.PROBE, question)
        while not owner.answers:
            supervisor.poll()
    return owner.answers[0]


class _OneQuestion:
    def __init__(self, time_limit: float) -> None:
        self.answers: list[Any] = []
        self._time_limit = time_limit

    def on_message(self, worker: Worker, kind: int, payload: bytes) -> None:
        if kind == protocol.ANSWER:
            self.answers.append(pickle.loads(payload))

    def time_limit(self, worker: Worker) -> float:
        return self._time_limit

    def on_stop(self, worker: Worker, fault: Fault | None) -> float:
        return 0.0

    def on_exit(self, worker: Worker, exit: Exit) -> None:
        self.answers.append(exit.fault)
