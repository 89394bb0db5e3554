"""A worker's job under the `central` plan: step its copies when told to.

They take turns on the main thread, unless they mostly wait. Then each lives on a thread of its
own, from being made to being closed, so that none stalls another.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from typing import Any

import numpy as np

from outpace_worker.envs.factory import EnvFactory
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection, Hangup
from outpace_worker.ipc.serve import EnvConfig
from outpace_worker.ipc.step_server import WorkerConfig, station_for
from outpace_worker.ipc.waiting import AwakeClock
from outpace_worker.spec import Spec


def serve(
    link: Connection, env_config: EnvConfig, env_factory: EnvFactory, order: WorkerConfig
) -> None:
    if order.threaded and len(order.trajectories) > 1:
        _serve_on_threads(link, env_config, env_factory, order)
    station = station_for(link, env_factory, order.trajectories, order)
    link.waiter.may_spin = order.may_spin
    link.send(protocol.ALIVE, protocol.FIRST_RESET)
    while True:
        kind, payload = link.next()
        if kind == protocol.ALIVE:  # The trainer asks to hear when all that came before is done.
            link.send(kind, payload)
        else:
            station.handle(kind, payload)


class _Lane:
    """One copy's queue of work."""

    def __init__(self, link: Connection, trajectory: int, order: WorkerConfig) -> None:
        self.trajectory = trajectory
        self.work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_made = threading.Event()
        self.handled = 0
        self.is_busy = False
        self._link, self._order = link, order

    def launch_and_run(self, env_config: EnvConfig, spec: Spec) -> None:
        link = self._link
        with contextlib.suppress(Hangup), link.reporting_faults():
            env_factory = env_config.launch(self.trajectory)
            with contextlib.closing(env_factory), link.reporting_faults():
                spec.require_alike(env_factory.spec, self.trajectory)
                try:
                    self.run(env_factory)
                except SystemExit as leaving:  # It would end this thread alone, in silence.
                    os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        self.is_made.set()

    def run(self, env_factory: EnvFactory) -> None:
        trajectories = range(self.trajectory, self.trajectory + 1)
        station = station_for(self._link, env_factory, trajectories, self._order)
        self.is_made.set()
        for kind, payload in iter(self.work.get, None):
            if kind == protocol.ALIVE:
                payload()
                continue
            self.is_busy = True
            station.handle(kind, payload)
            self.is_busy = False
            self.handled += 1
        self._link.hang_up()


def _serve_on_threads(
    link: Connection, env_config: EnvConfig, env_factory: EnvFactory, order: WorkerConfig
) -> None:
    lanes = [_Lane(link, trajectory, order) for trajectory in order.trajectories]
    threads = []
    try:
        for lane in lanes[1:]:  # One at a time: constructors are rarely safe side by side.
            args = env_config, env_factory.spec
            threads.append(threading.Thread(target=lane.launch_and_run, args=args, daemon=True))
            threads[-1].start()
            lane.is_made.wait()
            link.send(protocol.ALIVE)
        link.send(protocol.ALIVE, protocol.FIRST_RESET)
        threading.Thread(target=_dispatch, args=(link, lanes, order), daemon=True).start()
        with link.reporting_faults():
            lanes[0].run(env_factory)
    finally:
        for lane in lanes:
            lane.work.put(None)
        env_factory.close()  # First, in case another copy hangs.
        for thread in threads:
            thread.join()


def _dispatch(link: Connection, lanes: list[_Lane], order: WorkerConfig) -> None:
    """Pass work to the lanes, and time them: to the trainer, the others would hide a hung one."""
    clock, all_reset = AwakeClock(order.step_timeout), threading.Event()
    seen = [(0, 0.0)] * len(lanes)
    with contextlib.suppress(Hangup):
        while True:
            kind, payload = link.receive(clock.tick) or (None, b"")
            if kind == protocol.STEP:
                for trajectory in np.frombuffer(payload, np.int64)[:, None]:
                    lanes[trajectory[0] - order.trajectories.start].work.put(
                        (kind, trajectory.tobytes())
                    )
            elif kind is not None:
                work = (
                    _echo(link, payload, len(lanes), all_reset)
                    if kind == protocol.ALIVE
                    else payload
                )
                for lane in lanes:
                    lane.work.put((kind, work))
            now = clock.read()
            limit = order.step_timeout * (
                1 if all_reset.is_set() else protocol.FIRST_RESET_TIMEOUTS
            )
            for i, lane in enumerate(lanes):
                if not lane.is_busy or lane.handled != seen[i][0]:
                    seen[i] = lane.handled, now
                elif now - seen[i][1] > limit:
                    link.tell(
                        protocol.FAULT, Fault(Fault.HUNG, protocol.overdue(limit), lane.trajectory)
                    )
                    link.hang_up()
    for lane in lanes:
        lane.work.put(None)


def _echo(link: Connection, payload: bytes, lanes: int, done: threading.Event) -> Any:
    """What each lane calls on reaching an ALIVE message. The last to do so answers it."""
    to_come = list(range(lanes))

    def arrive() -> None:
        if to_come.pop() == 0:
            done.set()
            link.send(protocol.ALIVE, payload)

    return arrive
