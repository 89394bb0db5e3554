"""Envs in workers that all step at once: what both libraries' vector envs are built on."""

from __future__ import annotations

import logging
import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from outpace.config import files
from outpace.config.plan import ALREADY_MADE, count_workers
from outpace.config.schema import parse
from outpace.planner.verdicts import process_each
from outpace.processes import faults, serialization
from outpace.processes.faults import STEP_TIMEOUT
from outpace.processes.group import WorkerGroup, share_out, threads_each
from outpace.tools.vector.doorbell import NOTHING_TO_SAY, READ_IT
from outpace.tools.vector.layout import Copier, Layout, mapped_tree
from outpace.tools.vector.worker_envs import Note
from outpace.utils.machine import usable_cores
from outpace_worker.checks.shared_state import APART, LONG_TEST, SHARED, TOO_SLOW_TO_TEST
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, OutpaceError, UsageError, WorkerTraceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock, Waiter

_JOB = "outpace.tools.vector.worker:serve"
_SHARED_DTYPES = {np.dtype(code): code.encode() for code in "?bBhHiIlLqQefd"}

log = logging.getLogger("outpace")


class VectorClient:
    def __init__(
        self,
        env: Any,
        count: int | None,
        workers: int | None,
        env_arg: Mapping[str, Any] | Iterable[str] | None,
        step_timeout: float | str | None,
        mode: AutoresetMode,
        check_copies: bool,
    ) -> None:
        given = parse({"envs": count, "workers": workers, "step_timeout": step_timeout})
        targets = _targets(env, given.get("envs"))
        args = serialization.pack(files.pairs(env_arg, "env_arg"), "the env's arguments")
        packed = {id(t): serialization.pack(t, "the env", code=t) for t in targets}
        self.count, cores = len(targets), usable_cores()
        workers = min(count_workers(self.count, given["workers"], cores), self.count)
        if check_copies and workers < self.count:
            verdict, refusal = _sharing([(packed[id(target)], args) for target in targets[:2]])
            if verdict != APART:
                workers = self.count
                log.warning("%s", process_each(verdict, refusal, workers, "check_copies=False"))
        self._shares = share_out(self.count, workers)
        self._timeout = math.inf  # Until the envs are made.
        self._clock = AwakeClock(given["step_timeout"] or math.inf)
        self._is_closed = False
        self._is_started = False  # A step or a reset that nobody has begun to wait for.
        self._owing: set[int] = set()
        self._request = 0
        self._unread = [0] * workers  # Empty replies that a bell has stood for.
        self._answers: dict[int, protocol.Message] = {}
        self._waiter = Waiter(self._listen)
        self._site = WorkerGroup(_JOB, None, threads_each(workers, cores))
        self._finalizer = weakref.finalize(self, self._site.close)
        try:
            self._processes = [self._site.start(worker) for worker in range(workers)]
            for worker, share in enumerate(self._shares):
                recipes = {index: (packed[id(targets[index])], args) for index in share}
                self._processes[worker].send(protocol.OPEN, pickle.dumps(recipes))
                self._owing.add(worker)
            facts = self.wait()
            self.observation_space, self.action_space, self.metadata, self.render_mode = facts[0]
            _require_alike(facts)
            build = partial(Layout, self.observation_space, self.action_space, self.count, workers)
            self.layout = self._site.memory.lay_out(build)
        except BaseException:
            self.close()
            raise
        self._timeout = given["step_timeout"] or math.inf
        self._copiers = mapped_tree(Copier, self.layout.observations)
        self._loose: list[Any] = [None] * self.count  # Observations that have no fixed size.
        # The caller sleeps while the workers step, so it needs no core of its own.
        self._waiter.may_spin = workers < cores
        for worker, process in enumerate(self._processes):
            start = self._site.memory.handle, self.count, workers, worker, mode, workers <= cores
            process.send(protocol.START, pickle.dumps(start))

    def start_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """`split` gives each env's action, for a batch that is not one plain array."""
        self._settle()
        is_plain = type(actions) is np.ndarray and actions.shape == self.layout.action_shape
        if is_plain and (code := _SHARED_DTYPES.get(actions.dtype)):
            self.layout.actions(code[0])[...] = actions
            self._ask(protocol.STEP, [code] * len(self._shares), hint=code[0])
            return
        each = list(split(actions))
        if len(each) != self.count:
            raise UsageError(f"step() got {len(each)} actions for {self.count} envs.")
        self._ask(protocol.STEP, [pickle.dumps(each[s.start : s.stop]) for s in self._shares])

    def start_reset(self, requests: dict[int, dict[str, Any]]) -> None:
        """The keywords of `reset`, for each env that is to be reset."""
        self._settle()
        self._ask(protocol.RESET, [serialization.pack(requests, "the options")] * len(self._shares))

    def finish(self, copy: bool) -> tuple[Any, list[Note]]:
        """The observations after a step or a reset, and what else there is to say."""
        if not self._is_started:
            raise NoAsyncCallError("There is no step or reset to wait for. Start one.", "step")
        self._is_started = False
        notes, observations = self.wait(), self.layout.observations
        if observations is not None:
            return mapped_tree(Copier.__call__, self._copiers) if copy else observations, notes
        for note in notes:
            self._loose[note.env] = note.observation
        space = self.observation_space
        empty: Any = create_empty_array(space, self.count)
        return concatenate(space, self._loose, empty), notes

    def apply(
        self, function: Callable[[Any, Any], Any], values: Iterable[tuple[int, Any]]
    ) -> list[Any]:
        """`function(env, value)` in the workers, for each pair of an env's index and a value."""
        self._settle()
        everyone = range(self.count)
        asked = [(place, everyone[index], value) for place, (index, value) in enumerate(values)]
        shares = [[item for item in asked if item[1] in share] for share in self._shares]
        self._ask(
            protocol.CALL,
            [serialization.pack((function, s), "the call's arguments") for s in shares],
        )
        return [result for _, result in sorted(self.wait(), key=lambda pair: pair[0])]

    def wait(self) -> list[Any]:
        """Every worker's answers, in order. An env's exception is raised here as itself."""
        for worker, unread in enumerate(self._unread):
            if unread:  # Now, while the worker is busy.
                self._hear(worker)
        began = self._clock.read()
        while self._owing:
            if not self._waiter.wait(self._clock.tick):
                self._check_on_workers(self._clock.read() - began)
        answers, self._answers = self._answers, {}
        results = []
        for _, (kind, payload) in sorted(answers.items()) if answers else ():
            if kind == protocol.FAULT:
                error, stack = pickle.loads(payload)
                raise error from WorkerTraceback(stack)
            results += pickle.loads(payload)
        return results

    def close(self) -> None:
        self._is_closed = True
        self._owing.clear()
        self._finalizer()

    def _ask(self, kind: int, payloads: list[bytes], hint: int = READ_IT) -> None:
        self._request += 1
        self._is_started = kind != protocol.CALL
        for worker in range(len(payloads)):
            self._owing.add(worker)
            self.layout.requests.ring(worker, self._request, hint)
        for process, payload in zip(self._processes, payloads, strict=True):
            process.send(kind, payload)

    def _listen(self, timeout: float | None) -> bool:
        """Take in the replies that have come, and say whether there were any."""
        if not timeout:
            for worker in self._owing:
                hint = self.layout.replies.hint(worker, self._request)
                if hint == NOTHING_TO_SAY:
                    self._owing.remove(worker)
                    self._unread[worker] += 1
                    return True
                if hint:
                    return self._hear(worker)
            return False
        return sum(map(self._hear, self._site.wait(timeout))) > 0

    def _hear(self, worker: int) -> bool:
        messages = self._processes[worker].receive()
        if messages is None:
            self._fail(worker, None)
        for message in messages:
            if message[0] == protocol.LOG:
                log.warning("%s", pickle.loads(message[1])[1])
            elif self._unread[worker]:
                self._unread[worker] -= 1
            else:
                self._owing.remove(worker)
                if message[1]:
                    self._answers[worker] = message
        return bool(messages)

    def _settle(self) -> None:
        if self._is_closed:
            raise OutpaceError("This vector env is closed. Make a new one.")
        if self._is_started:
            raise AlreadyPendingCallError("A step or a reset is under way. Wait for it.", "step")
        if self._owing:  # Ctrl-C broke into the last wait.
            self.wait()

    def _check_on_workers(self, waited: float) -> None:
        for worker in self._owing:
            if self._processes[worker].status is not None:
                self._fail(worker, None)
            if waited > self._timeout:
                self._fail(worker, Fault(Fault.HUNG, protocol.overdue(self._timeout)))

    def _fail(self, worker: int, fault: Fault | None) -> NoReturn:
        """The caller's trainer has no way to hear of a restart, so there is none."""
        process = self._processes[worker]
        self._site.disconnect(process)
        fault = faults.completed(fault, *self._site.reap(process, is_hung=fault is not None))
        self.close()
        raise faults.located(fault, self._shares[worker]).error("The vector env is now closed.")


def _sharing(recipes: list[tuple[bytes, bytes]]) -> tuple[str, str]:
    """The verdict on two copies in one process, and any failure, from a worker of its own."""
    with closing(WorkerGroup(_JOB, None, threads=1)) as site:
        process = site.start(None)
        process.send(protocol.PROBE, pickle.dumps((recipes, LONG_TEST)))
        clock = AwakeClock(STEP_TIMEOUT)
        heard_at = clock.read()
        while clock.read() - heard_at < STEP_TIMEOUT:
            if not site.wait(clock.tick) and process.status is None:
                continue
            heard_at, heard = clock.read(), process.receive()
            if heard is None or (not heard and process.status is not None):
                return SHARED, "the process crashed"
            for kind, payload in heard:
                if kind == protocol.REPORT:
                    return pickle.loads(payload)[0], ""
                if kind == protocol.FAULT:
                    return SHARED, repr(pickle.loads(payload)[0])
    return TOO_SLOW_TO_TEST, ""


def _targets(env: Any, count: int | None) -> Sequence[Any]:
    if isinstance(env, list | tuple):
        if not env or count not in (None, len(env)):
            raise UsageError(f"The list has {len(env)} envs. Give one for each copy.")
        targets = env
    elif count is None:
        raise UsageError("Say how many copies to make, or give a list of functions.")
    else:
        targets = [env] * count
    if any(map(is_instance, targets)):
        raise UsageError(ALREADY_MADE)
    return targets


def _require_alike(facts: list[Any]) -> None:
    for index, (before, after) in enumerate(pairwise(facts), 1):
        if before[:2] != after[:2]:
            raise UsageError(
                f"Env {index} has other spaces than env 0: {after[0]} and {after[1]}. "
                "Give every copy the same."
            )
