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

from outpace.workers import faults, shipping
from outpace.workers.process import WorkerProcess
from outpace.workers.site import Site
from outpace_worker import boot, wire
from outpace_worker.errors import Fault, OutpaceError
from outpace_worker.host import Recipe, unpack
from outpace_worker.seeds import copy_seed
from outpace_worker.spec import Spec
from outpace_worker.waiting import AwakeClock

LEAST_MAKING_SECONDS = 120.0  # Imports, and a simulator's launch.
_MEMORY_SECONDS = 1.0
GONE = -1  # What the listener hears when a worker's process has been dismissed.

log = logging.getLogger("outpace")


@dataclass(eq=False)
class Worker:
    """A place in the crew, which one process after another fills."""

    copies: range
    process: WorkerProcess | None = None
    life: int = -1  # How many processes came before this one.
    stage: bytes = wire.MAKING
    copies_made: int = 0  # Before it was employed.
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
        return self.process is not None and self.stage == wire.RUNNING


Listener = Callable[[Worker, int, bytes], None]


class Crew:
    """It starts with one worker and one copy, to read the Spec from, and keeps them."""

    spec: Spec
    fixed_count: int | None
    ticks_together: bool
    is_atari: bool
    settled: dict[str, Any]
    is_native = False

    def __init__(
        self,
        recipe: Recipe,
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
        self.use(recipe)
        self._memory_limit = memory_limit
        self._least_making_seconds = least_making_seconds
        self._clock = AwakeClock(self.step_timeout)
        self._tended_at = self._weighed_at = 0.0
        self.verdicts = faults.Verdicts(recipe.offset)
        self._said: set[str] = set()
        self._job: Callable[[Worker], bytes] | None = None
        self._listener: Listener = lambda *_: None
        self._seed: int | None = None
        self._calls: list[bytes] = []
        self._known_calls: dict[bytes, bytes] = {}  # So that a repeated call is kept once.
        self._call_number = 0
        self._replies: dict[int, Any] | None = None  # By copy, while a call is out.
        self._burials = ThreadPoolExecutor(32, "outpace-burial")
        self.site = Site("outpace_worker.host:serve", python, threads)
        try:
            self._start(self.workers[0])
            while not self._has_spec:
                self.poll(math.inf)
        except BaseException:
            self.close()
            raise

    def use(self, recipe: Recipe) -> None:
        """For every worker that starts from now on."""
        self.recipe = recipe
        self._packed_recipe = shipping.pack(recipe, "the env", self._is_foreign, recipe.env)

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
            worker.owed, worker.stage = 0, wire.RUNNING
            if kind == wire.ANSWER:
                answers[worker], worker.copies_made = pickle.loads(payload)

        self._listener = hear
        for worker, question in workers.items():
            self.send(worker, wire.PROBE, wire.pack_portably(question))
            worker.owed = 1
        while any(worker.process and worker.owed for worker in workers):
            self.poll(math.inf)
        for worker in workers:
            if worker.burial:
                fault = faults.completed(worker.fault, *worker.burial.result())
                answers[worker] = faults.located(fault, worker.copies)
        return [answers[worker] for worker in workers]

    def hire(self, shares: Sequence[range], threaded: bool = False) -> None:
        """Have a worker for each share of the copies. They wait for `employ`.

        One with too many is replaced, since to close a copy might break those beside it.
        """
        wanted = {share.start: share for share in shares}
        for worker in self.workers:
            share = wanted.get(worker.copies.start)
            if share is None or worker.copies_made > (1 if threaded else len(share)):
                self.let_go(worker)
        for worker in self.workers:
            if worker.burial:  # It may hold a port that a new copy needs.
                worker.burial.result()
        kept = {worker.copies.start: worker for worker in self.workers if worker.process}
        self.workers = [kept.get(share.start) or Worker(share) for share in shares]
        for worker, share in zip(self.workers, shares, strict=True):
            worker.copies = share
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
                self.send(worker, wire.START, job(worker))
                worker.stage = wire.MAKING
            else:  # It failed before it had a job, which is judged as any other fault.
                worker.due_at, worker.stage = 0.0, wire.MAKING
        while any(w.stage == wire.MAKING or not w.process for w in self.workers):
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
        packed = shipping.pack((name, args, kwargs), "the call's arguments", self._is_foreign)
        self._calls.append(self._known_calls.setdefault(packed, packed))
        self._call_number += 1
        asking = wire.pack_portably((self._call_number, [], packed))
        for worker in self.workers:
            self.send(worker, wire.CALL, asking)
        replies = self._replies = {}
        try:
            while self._has_unanswered(range(self.workers[-1].copies.stop)):
                self.poll(math.inf)
        finally:
            self._replies = None
        for reply in replies.values():
            if isinstance(reply, Fault):
                self._calls.pop()
                raise reply.error()
        return [replies[copy] for copy in sorted(replies)]

    def own_up_to(self, earlier: Sequence[Fault]) -> None:
        """Tell and count faults that `ask` met, as if they had come in training."""
        for fault in earlier:
            self.verdicts.tell(fault, "That was while it was measured; a new copy took over.")
        self.restarts += len(earlier)

    def tell_last_faults(self) -> None:
        """Those that came too near the end for a restart."""
        for worker in self.workers:
            if worker.burial and not worker.is_spent:
                fault = faults.completed(worker.fault, *worker.burial.result())
                self.verdicts.tell(faults.located(fault, worker.copies), "The run was ending.")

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
        worker.stage, worker.steps, worker.heard_at = wire.MAKING, 0, self._clock.read()
        self.send(worker, wire.OPEN, wire.pack_portably((self._packed_recipe, worker.copies.start)))
        if self._job:
            self.send(worker, wire.START, self._job(worker))
        if self._calls:
            self._reset(worker, is_rehearsal=True)
            replayed = list(self._calls)
            asked = replayed.pop() if self._has_unanswered(worker.copies) else None
            self.send(worker, wire.CALL, wire.pack_portably((self._call_number, replayed, asked)))
        self._reset(worker)

    def _reset(self, worker: Worker, is_rehearsal: bool = False) -> None:
        if self._seed is not None:
            # A new life has new seeds, or it would walk into the same fault.
            seed = copy_seed(self._seed, worker.life) if worker.life else self._seed
            self.send(worker, wire.RESET, wire.pack_portably((seed, is_rehearsal)))
            if not is_rehearsal:
                self.send(worker, wire.ALIVE, wire.RUNNING)
            if worker.stage == wire.RUNNING:
                worker.stage = wire.FIRST_RESET

    def _hear(self, worker: Worker, now: float) -> None:
        worker.heard_at = now
        messages = worker.process.receive() if worker.process else []
        if messages is None:
            self._dismiss(worker, None)
        for kind, payload in messages or ():
            if kind == wire.ALIVE:
                worker.stage = payload or worker.stage
            elif kind == wire.FAULT:
                self._dismiss(worker, pickle.loads(payload))
            elif kind in (wire.FACTS, wire.REPLY, wire.LOG):
                self._note(worker, kind, pickle.loads(payload))
            else:
                self._listener(worker, kind, payload)
            if worker.process is None:
                break

    def _note(self, worker: Worker, kind: int, value: Any) -> None:
        if kind == wire.FACTS and self._has_spec:
            self.spec.require_alike(Spec.from_json(value[0]), worker.copies.start)
        elif kind == wire.FACTS:
            self.spec, self._has_spec = Spec.from_json(value[0]), True
            self.fixed_count, self.ticks_together, self.is_atari, self.settled = value[1:]
            if self.settled:
                self.use(self.recipe.given(self.settled))
        elif kind == wire.LOG and value[0] not in self._said:
            self._said.add(value[0])
            log.warning("%s", value[1])
        elif kind == wire.REPLY and value[0] == self._call_number and self._replies is not None:
            first, results = value[1], unpack(value[2], "the call's result")
            if isinstance(results, Fault):
                results = [results] * (worker.copies.stop - first)
            self._replies.update(enumerate(results, first))

    def _has_unanswered(self, copies: range) -> bool:
        return self._replies is not None and any(copy not in self._replies for copy in copies)

    def _is_awaited(self, worker: Worker) -> bool:
        # Until there is a seed, one that has made its copies is only waiting for the others.
        is_resetting = worker.stage == wire.FIRST_RESET and self._seed is not None
        is_starting = worker.stage == wire.MAKING or is_resetting
        return is_starting or worker.owed > 0 or self._has_unanswered(worker.copies)

    def _dismiss(self, worker: Worker, fault: Fault | None) -> None:
        process, worker.process, worker.fault, worker.owed = worker.process, None, fault, 0
        assert process is not None
        self.site.dismiss(process)
        is_hung = fault is not None and fault.kind == Fault.HUNG
        worker.burial = self._burials.submit(self.site.bury, process, is_hung)
        is_probed = self._job is None and self._has_spec  # Then `ask` tells of it.
        if fault and fault.kind in (Fault.USAGE, Fault.INVALID) and not is_probed:
            raise fault.error()
        worker.due_at = perf_counter()
        if not worker.is_spent:
            if self.recipe.evaluates:  # `play` has its own limit for episodes that never end.
                worker.streak.note_ending(0)
            worker.due_at += worker.streak.add_fault(worker.steps, len(worker.copies))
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
                self._dismiss(worker, Fault(Fault.HUNG, wire.overdue(self._time_limit(worker))))
        if self._memory_limit and now - self._weighed_at > _MEMORY_SECONDS:
            self._weighed_at = now
            for worker in filter(lambda worker: worker.is_up, self.workers):
                if worker.process and worker.process.family.memory() > self._memory_limit:
                    self.send(worker, wire.RETIRE)

    def _time_limit(self, worker: Worker) -> float:
        limit = self.step_timeout
        limit *= 1 if worker.stage == wire.RUNNING else wire.FIRST_RESET_TIMEOUTS
        limit = max(limit, self._least_making_seconds) if worker.stage == wire.MAKING else limit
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
            is_first_start = worker.life == 0 and worker.stage == wire.MAKING
            self.verdicts.judge(fault, worker.copies, worker.streak, is_first_start)
            self.restarts += 1
        worker.is_spent, worker.burial = False, None
        self._start(worker)
