"""Keep training workers alive: notice faults, replace a worker, and bring the new one up to date.

Everything happens inside `poll`, on the caller's thread, and waits for no single worker.
"""

from __future__ import annotations

import logging
import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from outpace.processes import faults, serialization
from outpace.processes.group import WorkerGroup
from outpace.processes.worker_process import WorkerProcess
from outpace_worker import boot
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import Fault, OutpaceError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig, unpack
from outpace_worker.ipc.waiting import AwakeClock
from outpace_worker.spec import Spec

LEAST_MAKING_SECONDS = 120.0  # Imports, and a simulator's launch.
_MEMORY_SECONDS = 1.0
GONE = -1  # What the listener hears when a worker's process has been dismissed.

log = logging.getLogger("outpace")


@dataclass(eq=False)
class Worker:
    """A place in the crew, which one process after another fills."""

    instances: range
    process: WorkerProcess | None = None
    life: int = -1  # How many processes came before this one.
    stage: bytes = protocol.MAKING
    instances_made: int = 0  # Before it was employed.
    steps: int = 0  # Since it started, as the crew's owner counts them.
    owed: int = 0  # Answers that it owes the crew's owner.
    heard_at: float = 0.0
    streak: faults.Streak = field(default_factory=faults.Streak)
    fault: Fault | None = None
    is_spent: bool = False  # It is being recycled, and did nothing wrong.
    burial: Future[tuple[int, str]] | None = None
    due_at: float = 0.0

    @property
    def is_up(self) -> bool:
        return self.process is not None and self.stage == protocol.RUNNING


Listener = Callable[[Worker, int, bytes], None]


class EnvWorkers:
    """It starts with one worker and one copy, to read the Spec from, and keeps them."""

    spec: Spec
    fixed_count: int | None
    ticks_together: bool
    is_atari: bool
    resolved_env_args: dict[str, Any]
    is_native = False

    def __init__(
        self,
        env_config: EnvConfig,
        python: str | None,
        threads: int,
        step_timeout: float | None,
        memory_limit: int | None = None,
        least_making_seconds: float = LEAST_MAKING_SECONDS,
    ) -> None:
        self.workers = [Worker(range(1))]
        self.restarts = 0
        self.step_timeout = step_timeout or faults.STEP_TIMEOUT
        self.patience = math.inf  # If less than any other time limit, it takes its place.
        self.is_abandoned = False
        self._has_spec = False
        self._is_foreign = python is not None
        self.use(env_config)
        self._memory_limit = memory_limit
        self._least_making_seconds = least_making_seconds
        self._clock = AwakeClock(self.step_timeout)
        self._tended_at = self._weighed_at = 0.0
        self.verdicts = faults.FaultLog(env_config.offset)
        self._said: set[str] = set()
        self._job: Callable[[Worker], bytes] | None = None
        self._listener: Listener = lambda *_: None
        self._seed: int | None = None
        self._calls: list[bytes] = []
        self._known_calls: dict[bytes, bytes] = {}  # So that a repeated call is kept once.
        self._call_number = 0
        self._replies: dict[int, Any] | None = None  # By copy, while a call is out.
        self._burials = ThreadPoolExecutor(32, "outpace-burial")
        self.site = WorkerGroup("outpace_worker.ipc.serve:serve", python, threads)
        try:
            self._start(self.workers[0])
            while not self._has_spec:
                self.poll(math.inf)
        except BaseException:
            self.close()
            raise

    def use(self, env_config: EnvConfig) -> None:
        """For every worker that starts from now on."""
        self.env_config = env_config
        self._packed_env_config = serialization.pack(
            env_config, "the env", self._is_foreign, env_config.env
        )

    def ask(self, workers: Sequence[Worker], *question: Any) -> list[Any]:
        """Put a question to these workers' `Probe` at once, before they are employed.

        One that fails answers with its Fault, and its place is empty until the next `hire`.
        """
        return self._ask(dict.fromkeys(workers, question))

    def ask_each(self, question: str, values: Sequence[Any]) -> list[Any]:
        """Every worker, with a value of its own."""
        return self._ask({w: (question, v) for w, v in zip(self.workers, values, strict=True)})

    def _ask(self, workers: dict[Worker, tuple[Any, ...]]) -> list[Any]:
        answers: dict[Worker, Any] = {}

        def hear(worker: Worker, kind: int, payload: bytes) -> None:
            worker.owed, worker.stage = 0, protocol.RUNNING
            if kind == protocol.ANSWER:
                answers[worker], worker.instances_made = pickle.loads(payload)

        self._listener = hear
        for worker, question in workers.items():
            self.send(worker, protocol.PROBE, protocol.pack_portably(question))
            worker.owed = 1
        while any(worker.process and worker.owed for worker in workers):
            self.poll(math.inf)
        for worker in workers:
            if worker.burial:
                fault = faults.completed(worker.fault, *worker.burial.result())
                answers[worker] = faults.located(fault, worker.instances)
        return [answers[worker] for worker in workers]

    def spawn(self, shares: Sequence[range], threaded: bool = False) -> None:
        """Have a worker for each share of the copies. They wait for `employ`.

        One with too many is replaced, since to close a copy might break those beside it.
        """
        wanted = {share.start: share for share in shares}
        for worker in self.workers:
            share = wanted.get(worker.instances.start)
            if share is None or worker.instances_made > (1 if threaded else len(share)):
                self.let_go(worker)
        for worker in self.workers:
            if worker.burial:  # It may hold a port that a new copy needs.
                worker.burial.result()
        kept = {worker.instances.start: worker for worker in self.workers if worker.process}
        self.workers = [kept.get(share.start) or Worker(share) for share in shares]
        for worker, share in zip(self.workers, shares, strict=True):
            worker.instances = share
            if not worker.process:
                self._start(worker)

    def let_go(self, worker: Worker) -> None:
        """Before it is employed."""
        if worker.process:
            self._dismiss(worker, None)

    def employ(self, job: Callable[[Worker], bytes], listener: Listener) -> None:
        """Give each worker its job, and wait until all have made their copies."""
        self._job, self._listener = job, listener
        for worker in self.workers:
            if worker.process:
                self.send(worker, protocol.START, job(worker))
                worker.stage = protocol.MAKING
            else:  # It failed before it had a job, which is judged as any other fault.
                worker.due_at, worker.stage = 0.0, protocol.MAKING
        while any(w.stage == protocol.MAKING or not w.process for w in self.workers):
            self.poll(math.inf)

    def recycle(self, worker: Worker) -> None:
        worker.is_spent, worker.streak = True, faults.Streak()
        self._dismiss(worker, None)

    def reset(self, seed: int) -> None:
        self._seed = seed
        for worker in self.workers:
            worker.heard_at = self._clock.read()
            self._reset(worker)

    def send(self, worker: Worker, kind: int, payload: bytes = b"") -> None:
        if worker.process:
            if not self._is_awaited(worker):
                worker.heard_at = self._clock.read()
            worker.process.send(kind, payload)

    def poll(self, deadline: float) -> None:
        """Pass what workers have sent to the listener. It waits a tenth of a second at most."""
        if self.is_abandoned:
            raise OutpaceError("These workers are no longer wanted.")
        senders = self.site.wait(max(0.0, min(deadline - perf_counter(), self._clock.tick)))
        now = self._clock.read()
        for worker in senders:
            self._hear(worker, now)
        if now - self._tended_at >= self._clock.tick / 2:
            self._tended_at = now
            self._tend(now)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every copy, and later on every copy that replaces one."""
        packed = serialization.pack((name, args, kwargs), "the call's arguments", self._is_foreign)
        self._calls.append(self._known_calls.setdefault(packed, packed))
        self._call_number += 1
        asking = protocol.pack_portably((self._call_number, [], packed))
        for worker in self.workers:
            self.send(worker, protocol.CALL, asking)
        replies = self._replies = {}
        try:
            while self._has_unanswered(range(self.workers[-1].instances.stop)):
                self.poll(math.inf)
        finally:
            self._replies = None
        for reply in replies.values():
            if isinstance(reply, Fault):
                self._calls.pop()
                raise reply.error()
        return [replies[instance] for instance in sorted(replies)]

    def report_faults(self, earlier: Sequence[Fault]) -> None:
        """Tell and count faults that `ask` met, as if they had come in training."""
        for fault in earlier:
            self.verdicts.tell(fault, "That was while it was measured; a new copy took over.")
        self.restarts += len(earlier)

    def tell_last_faults(self) -> None:
        """Those that came too near the end for a restart."""
        for worker in self.workers:
            if worker.burial and not worker.is_spent:
                fault = faults.completed(worker.fault, *worker.burial.result())
                self.verdicts.tell(faults.located(fault, worker.instances), "The run was ending.")

    def abandon(self) -> None:
        """From another thread: make the one that waits on these workers stop, with an error."""
        self.is_abandoned = True

    def close(self) -> None:
        try:
            self._burials.shutdown()
        finally:
            self.site.close()

    def _start(self, worker: Worker) -> None:
        worker.process = self.site.start(worker)
        worker.life += 1
        worker.stage, worker.steps, worker.heard_at = protocol.MAKING, 0, self._clock.read()
        self.send(
            worker,
            protocol.OPEN,
            protocol.pack_portably((self._packed_env_config, worker.instances.start)),
        )
        if self._job:
            self.send(worker, protocol.START, self._job(worker))
        if self._calls:
            self._reset(worker, is_rehearsal=True)
            replayed = list(self._calls)
            asked = replayed.pop() if self._has_unanswered(worker.instances) else None
            self.send(
                worker, protocol.CALL, protocol.pack_portably((self._call_number, replayed, asked))
            )
        self._reset(worker)

    def _reset(self, worker: Worker, is_rehearsal: bool = False) -> None:
        if self._seed is not None:
            # A new life has new seeds, or it would walk into the same fault.
            seed = instance_seed(self._seed, worker.life) if worker.life else self._seed
            self.send(worker, protocol.RESET, protocol.pack_portably((seed, is_rehearsal)))
            if not is_rehearsal:
                self.send(worker, protocol.ALIVE, protocol.RUNNING)
            if worker.stage == protocol.RUNNING:
                worker.stage = protocol.FIRST_RESET

    def _hear(self, worker: Worker, now: float) -> None:
        worker.heard_at = now
        messages = worker.process.receive() if worker.process else []
        if messages is None:
            self._dismiss(worker, None)
        for kind, payload in messages or ():
            if kind == protocol.ALIVE:
                worker.stage = payload or worker.stage
            elif kind == protocol.FAULT:
                self._dismiss(worker, pickle.loads(payload))
            elif kind in (protocol.FACTS, protocol.REPLY, protocol.LOG):
                self._note(worker, kind, pickle.loads(payload))
            else:
                self._listener(worker, kind, payload)
            if worker.process is None:
                break

    def _note(self, worker: Worker, kind: int, value: Any) -> None:
        if kind == protocol.FACTS and self._has_spec:
            self.spec.require_alike(Spec.from_json(value[0]), worker.instances.start)
        elif kind == protocol.FACTS:
            self.spec, self._has_spec = Spec.from_json(value[0]), True
            self.fixed_count, self.ticks_together, self.is_atari, self.resolved_env_args = value[1:]
            if self.resolved_env_args:
                self.use(self.env_config.given(self.resolved_env_args))
        elif kind == protocol.LOG and value[0] not in self._said:
            self._said.add(value[0])
            log.warning("%s", value[1])
        elif kind == protocol.REPLY and value[0] == self._call_number and self._replies is not None:
            first, results = value[1], unpack(value[2], "the call's result")
            if isinstance(results, Fault):
                results = [results] * (worker.instances.stop - first)
            self._replies.update(enumerate(results, first))

    def _has_unanswered(self, instances: range) -> bool:
        return self._replies is not None and any(
            instance not in self._replies for instance in instances
        )

    def _is_awaited(self, worker: Worker) -> bool:
        # Until there is a seed, one that has made its copies is only waiting for the others.
        is_resetting = worker.stage == protocol.FIRST_RESET and self._seed is not None
        is_starting = worker.stage == protocol.MAKING or is_resetting
        return is_starting or worker.owed > 0 or self._has_unanswered(worker.instances)

    def _dismiss(self, worker: Worker, fault: Fault | None) -> None:
        process, worker.process, worker.fault, worker.owed = worker.process, None, fault, 0
        assert process is not None
        self.site.dismiss(process)
        is_hung = fault is not None and fault.kind == Fault.HUNG
        worker.burial = self._burials.submit(self.site.reap, process, is_hung)
        is_probed = self._job is None and self._has_spec  # Then `ask` tells of it.
        if fault and fault.kind in (Fault.USAGE, Fault.INVALID) and not is_probed:
            raise fault.error()
        worker.due_at = perf_counter()
        if not worker.is_spent:
            if self.env_config.evaluates:  # `play` has its own limit for episodes that never end.
                worker.streak.note_ending(0)
            worker.due_at += worker.streak.add_fault(worker.steps, len(worker.instances))
        if is_probed:
            worker.due_at = math.inf
        self._listener(worker, GONE, b"")

    def _tend(self, now: float) -> None:
        for worker in self.workers:
            if worker.process is None:
                self._replace(worker)
            elif worker.process.status is not None:
                self._hear(worker, now)
                if worker.process:  # Something that it forked is holding its socket open.
                    self._dismiss(worker, None)
            elif self._is_awaited(worker) and now - worker.heard_at > self._time_limit(worker):
                self._dismiss(worker, Fault(Fault.HUNG, protocol.overdue(self._time_limit(worker))))
        if self._memory_limit and now - self._weighed_at > _MEMORY_SECONDS:
            self._weighed_at = now
            for worker in filter(lambda worker: worker.is_up, self.workers):
                if worker.process and worker.process.family.memory() > self._memory_limit:
                    self.send(worker, protocol.RETIRE)

    def _time_limit(self, worker: Worker) -> float:
        limit = self.step_timeout
        limit *= 1 if worker.stage == protocol.RUNNING else protocol.FIRST_RESET_TIMEOUTS
        limit = max(limit, self._least_making_seconds) if worker.stage == protocol.MAKING else limit
        return min(limit, self.patience)

    def _replace(self, worker: Worker) -> None:
        """Only now is a fault counted and told: a run that was signalled never gets this far."""
        if worker.burial is None or not worker.burial.done() or perf_counter() < worker.due_at:
            return
        status, stack = worker.burial.result()
        if status == boot.UNFIT and not self._has_spec:
            raise faults.unfit(self.site.python)
        fault = faults.completed(worker.fault, status, stack)
        if not worker.is_spent:
            is_first_start = worker.life == 0 and worker.stage == protocol.MAKING
            self.verdicts.judge(fault, worker.instances, worker.streak, is_first_start)
            self.restarts += 1
        worker.is_spent, worker.burial = False, None
        self._start(worker)
