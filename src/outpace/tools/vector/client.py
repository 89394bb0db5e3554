"""The client behind both vector envs: it turns steps, resets and calls into requests."""

from __future__ import annotations

import logging
import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from outpace.config import files
from outpace.config.plan import ALREADY_MADE, count_workers
from outpace.config.schema import parse
from outpace.planner.independence_messages import process_each
from outpace.processes import serialization
from outpace.processes.faults import STEP_TIMEOUT
from outpace.processes.group import WorkerGroup, split_evenly, threads_each
from outpace.processes.supervisor import ask_once
from outpace.tools.vector.layout import ArrayCopier, VectorLayout, map_tree
from outpace.tools.vector.pool import VectorPool
from outpace.tools.vector.worker import PackedEnv
from outpace.tools.vector.worker_envs import EnvResult
from outpace.utils.machine import usable_cores
from outpace_worker.checks.shared_state import INDEPENDENT, LONG_TEST, SHARED, TOO_SLOW_TO_TEST
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, OutpaceError, UsageError
from outpace_worker.ipc import protocol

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
        factories = [(packed[id(target)], args) for target in targets]
        self.count, cores = len(targets), usable_cores()
        workers = min(count_workers(self.count, given["workers"], cores), self.count)
        if check_copies and workers < self.count:
            verdict, failure_reason = _test_sharing(factories[:2])
            if verdict != INDEPENDENT:
                workers = self.count
                log.warning(
                    "%s", process_each(verdict, failure_reason, workers, "check_copies=False")
                )
        self._env_ranges = split_evenly(self.count, workers)
        self.awaits_finish = False  # True from `start_step` or `start_reset` until `finish`.
        self._pickled_obs: list[Any] = [None] * self.count  # For a space with no fixed size.
        group = WorkerGroup(_ENTRY_POINT, None, threads_each(workers, cores))
        timeout = given["step_timeout"] or math.inf
        self._pool = VectorPool(group, self._env_ranges, timeout)
        weakref.finalize(self, self._pool.close)
        try:
            self._make_envs(factories)
            build = partial(VectorLayout, self.observation_space, self.action_space, self.count)
            self.layout = group.memory.lay_out(build)
            start = pickle.dumps((group.memory.handle, self.count, mode, workers <= cores))
            self._pool.request(protocol.START, [start] * workers)
            self._pool.wait()
        except BaseException:
            self.close()
            raise
        self._pool.timeout = timeout
        self._copiers = map_tree(ArrayCopier, self.layout.observations)
        # This process sleeps while the workers step, unless there is a core for it to spin on.
        group.waiter.may_spin = workers < cores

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
        if not self.awaits_finish:
            raise NoAsyncCallError("There is no step or reset to wait for. Start one.", "step")
        self.awaits_finish = False
        results, observations = self._pool.wait(), self.layout.observations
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
        return [result for _, result in sorted(self._pool.wait(), key=lambda pair: pair[0])]

    def close(self) -> None:
        self._pool.close()

    def _make_envs(self, factories: list[PackedEnv]) -> None:
        self._pool.start()
        shares = [{index: factories[index] for index in share} for share in self._env_ranges]
        self._pool.request(protocol.OPEN, [pickle.dumps(share) for share in shares])
        first, *others = self._pool.wait()
        self.observation_space, self.action_space, self.metadata, self.render_mode = first
        for index, other in enumerate(others, 1):
            if other[:2] != first[:2]:
                raise UsageError(
                    f"Env {index} has other spaces than env 0: {other[0]} and {other[1]}. "
                    "All must have the same."
                )

    def _send_request(self, kind: int, payloads: list[bytes]) -> None:
        self.awaits_finish = kind != protocol.CALL
        self._pool.request(kind, payloads)

    def _require_ready(self) -> None:
        if self._pool.is_closed:
            raise OutpaceError("This vector env is closed. Make a new one.")
        if self.awaits_finish:
            raise AlreadyPendingCallError("A step or a reset is under way. Wait for it.", "step")
        if self._pool.pending:  # Ctrl-C interrupted the last wait.
            self._pool.wait()


def _test_sharing(factories: list[PackedEnv]) -> tuple[str, str]:
    """Test two instances in a worker of their own. Return the verdict, and any error."""
    group = WorkerGroup(_ENTRY_POINT, None, threads=1)
    answer = ask_once(group, pickle.dumps((factories, LONG_TEST)), STEP_TIMEOUT)
    if not isinstance(answer, Fault):
        return answer, ""
    return (TOO_SLOW_TO_TEST, "") if answer.kind == Fault.HUNG else (SHARED, answer.problem)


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
