"""The client behind both vector envs: it sends each step to all workers, and waits for them."""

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
from outpace.tools.vector.layout import ArrayCopier, VectorLayout, map_tree
from outpace.tools.vector.worker_envs import EnvResult
from outpace.utils.machine import usable_cores
from outpace_worker.checks.shared_state import APART, LONG_TEST, SHARED, TOO_SLOW_TO_TEST
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, OutpaceError, UsageError, WorkerTraceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock

_ENTRY_POINT = "outpace.tools.vector.worker:serve"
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
            verdict, refusal = _test_sharing([(packed[id(target)], args) for target in targets[:2]])
            if verdict != APART:
                workers = self.count
                log.warning("%s", process_each(verdict, refusal, workers, "check_copies=False"))
        self._env_ranges = share_out(self.count, workers)
        self._timeout = math.inf  # Until the envs are made.
        self._clock = AwakeClock(given["step_timeout"] or math.inf)
        self._is_closed = False
        self._awaits_finish = False  # True from `start_step` or `start_reset` until `finish`.
        self._pending: set[int] = set()  # Workers that have not replied yet.
        self._replies: dict[int, protocol.Message] = {}
        self._group = WorkerGroup(_ENTRY_POINT, None, threads_each(workers, cores))
        self._finalizer = weakref.finalize(self, self._group.close)
        try:
            self._processes = [self._group.start(worker) for worker in range(workers)]
            for worker, share in enumerate(self._env_ranges):
                env_specs = {index: (packed[id(targets[index])], args) for index in share}
                self._processes[worker].send(protocol.OPEN, pickle.dumps(env_specs))
                self._pending.add(worker)
            descriptions = self.wait()
            self.observation_space, self.action_space, self.metadata, self.render_mode = (
                descriptions[0]
            )
            _require_same_spaces(descriptions)
            build = partial(VectorLayout, self.observation_space, self.action_space, self.count)
            self.layout = self._group.memory.lay_out(build)
        except BaseException:
            self.close()
            raise
        self._timeout = given["step_timeout"] or math.inf
        self._copiers = map_tree(ArrayCopier, self.layout.observations)
        self._pickled_obs: list[Any] = [None] * self.count  # For a space with no fixed size.
        # The caller sleeps while the workers step, so it needs no core of its own.
        self._group.waiter.may_spin = workers < cores
        start = self._group.memory.handle, self.count, mode, workers <= cores
        for process in self._processes:
            process.send(protocol.START, pickle.dumps(start))

    def start_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """Start a step. If `actions` is not one plain array, `split` gives each env's action."""
        self._require_ready()
        is_plain = type(actions) is np.ndarray and actions.shape == self.layout.action_shape
        if is_plain and (code := _SHARED_DTYPES.get(actions.dtype)):
            self.layout.actions(code[0])[...] = actions
            self._send_request(protocol.STEP, [code] * len(self._env_ranges))
            return
        per_env = list(split(actions))
        if len(per_env) != self.count:
            raise UsageError(f"step() got {len(per_env)} actions for {self.count} envs.")
        self._send_request(
            protocol.STEP, [pickle.dumps(per_env[s.start : s.stop]) for s in self._env_ranges]
        )

    def start_reset(self, requests: dict[int, dict[str, Any]]) -> None:
        """Start a reset. `requests` has the keywords of `reset` for each env to reset."""
        self._require_ready()
        self._send_request(
            protocol.RESET, [serialization.pack(requests, "the options")] * len(self._env_ranges)
        )

    def finish(self, copy: bool) -> tuple[Any, list[EnvResult]]:
        """Wait for a step or a reset, and return the observations and the other outputs."""
        if not self._awaits_finish:
            raise NoAsyncCallError("There is no step or reset to wait for. Start one.", "step")
        self._awaits_finish = False
        results, observations = self.wait(), self.layout.observations
        if observations is not None:
            return map_tree(ArrayCopier.__call__, self._copiers) if copy else observations, results
        for result in results:
            self._pickled_obs[result.env] = result.observation
        space = self.observation_space
        empty: Any = create_empty_array(space, self.count)
        return concatenate(space, self._pickled_obs, empty), results

    def apply(
        self, function: Callable[[Any, Any], Any], values: Iterable[tuple[int, Any]]
    ) -> list[Any]:
        """Call `function(env, value)` in the workers, for each pair of env index and value."""
        self._require_ready()
        indices = range(self.count)  # Indexing it resolves negative indices.
        calls = [
            (position, indices[index], value) for position, (index, value) in enumerate(values)
        ]
        shares = [[item for item in calls if item[1] in share] for share in self._env_ranges]
        self._send_request(
            protocol.CALL,
            [serialization.pack((function, s), "the call's arguments") for s in shares],
        )
        return [result for _, result in sorted(self.wait(), key=lambda pair: pair[0])]

    def wait(self) -> list[Any]:
        """Return all workers' replies in order. An env's exception is raised again here."""
        began = self._clock.read()
        while self._pending:
            if not sum(map(self._receive, self._group.wait(self._clock.tick))):
                self._check_workers(self._clock.read() - began)
        replies, self._replies = self._replies, {}
        results = []
        for _, (kind, payload) in sorted(replies.items()) if replies else ():
            if kind == protocol.FAULT:
                error, stack = pickle.loads(payload)
                raise error from WorkerTraceback(stack)
            results += pickle.loads(payload)
        return results

    def close(self) -> None:
        self._is_closed = True
        self._pending.clear()
        self._finalizer()

    def _send_request(self, kind: int, payloads: list[bytes]) -> None:
        self._awaits_finish = kind != protocol.CALL
        for worker, payload in enumerate(payloads):
            self._pending.add(worker)
            self._processes[worker].send(kind, payload)

    def _receive(self, worker: int) -> bool:
        messages = self._processes[worker].receive()
        if messages is None:
            self._fail(worker, None)
        for message in messages:
            if message[0] == protocol.LOG:
                log.warning("%s", pickle.loads(message[1])[1])
            else:
                self._pending.remove(worker)
                if message[1]:
                    self._replies[worker] = message
        return bool(messages)

    def _require_ready(self) -> None:
        if self._is_closed:
            raise OutpaceError("This vector env is closed. Make a new one.")
        if self._awaits_finish:
            raise AlreadyPendingCallError("A step or a reset is under way. Wait for it.", "step")
        if self._pending:  # Ctrl-C interrupted the last wait.
            self.wait()

    def _check_workers(self, waited: float) -> None:
        for worker in self._pending:
            if self._processes[worker].status is not None:
                self._fail(worker, None)
            if waited > self._timeout:
                self._fail(worker, Fault(Fault.HUNG, protocol.overdue(self._timeout)))

    def _fail(self, worker: int, fault: Fault | None) -> NoReturn:
        """Close and raise. Neither vector env interface can report a restart to the trainer."""
        process = self._processes[worker]
        self._group.disconnect(process)
        fault = faults.completed(fault, *self._group.reap(process, is_hung=fault is not None))
        self.close()
        raise faults.located(fault, self._env_ranges[worker]).error("The vector env is now closed.")


def _test_sharing(env_specs: list[tuple[bytes, bytes]]) -> tuple[str, str]:
    """The verdict on two copies in one process, and any failure, from a worker of its own."""
    with closing(WorkerGroup(_ENTRY_POINT, None, threads=1)) as site:
        process = site.start(None)
        process.send(protocol.PROBE, pickle.dumps((env_specs, LONG_TEST)))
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
            raise UsageError(f"The list has {len(env)} envs. Give one for each instance.")
        targets = env
    elif count is None:
        raise UsageError("Say how many instances to make, or give a list of functions.")
    else:
        targets = [env] * count
    if any(map(is_instance, targets)):
        raise UsageError(ALREADY_MADE)
    return targets


def _require_same_spaces(descriptions: list[Any]) -> None:
    for index, (previous, env) in enumerate(pairwise(descriptions), 1):
        if previous[:2] != env[:2]:
            raise UsageError(
                f"Env {index} has other spaces than env 0: {env[0]} and {env[1]}. "
                "All must have the same."
            )
