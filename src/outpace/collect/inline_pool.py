"""The pool of the `inline` plan. After an exception it makes its env instances again."""

from __future__ import annotations

import bdb
import math
import time
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from outpace.collect.pool import InlinePool
from outpace.processes import trainer_state
from outpace.processes.faults import FaultLog, with_instance
from outpace.processes.restart_policy import RestartPolicy
from outpace.utils.jit import Array
from outpace_worker.envs.factory import EnvFactory, Envs
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.envs.slots import ENDED, ENV_CONTINUES, STEP_DROPPED, Slots
from outpace_worker.errors import EnvError, Fault, user_traceback

_NONE = np.zeros(0, np.int64)
_MAX_SLEEP = 0.1  # So that a signal is acted on.


class RestartingPool(InlinePool):
    def __init__(
        self, env_factory: EnvFactory, start: Callable[[Slots | None], Envs], faults: FaultLog
    ) -> None:
        """`start` makes the plan's env instances, which report into the slots that it is given."""
        super().__init__(start(None))
        self._faults = faults
        self._env_factory, self._start = env_factory, start
        self._instances = range(len(self.slots.status) // self.spec.agents)
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self._seed = 0
        self._restart_policy, self._steps, self._is_counting = RestartPolicy(), 0, True
        self._fault: Fault | None = None  # While there is one, there are no envs to step.
        self._cause: BaseException | None = None
        self._due_at = self._earlier_reset_seconds = 0.0
        self._unreported: Array | None = None  # The first report of instances that `call` made.
        self._is_in_env = trainer_state.in_env_flag()

    @property
    def reset_seconds(self) -> float:
        return self._earlier_reset_seconds + self._envs.reset_seconds

    def reset(self, seed: int) -> Array:
        self._seed, self._unreported = seed, None
        if not self._fault:
            try:
                return self._envs.reset(seed)
            except (EnvError, SystemExit) as error:
                self._fail(error)
        return self._await_instances()

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        if self._fault:
            return self._restart_if_due()
        if self._unreported is not None:
            ids, self._unreported = self._unreported, None
            return ids
        self._is_in_env[0] = 1
        try:
            ids = self._envs.step(*self._sent)
        except (EnvError, SystemExit) as error:
            self._fail(error)
            return _NONE
        finally:
            self._is_in_env[0] = 0
        if self._is_counting:
            self._count(ids)
        return ids

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._fault:
            self._unreported = self._await_instances()
        results = self._envs.call(name, *args, **kwargs)
        self._calls.append((name, args, kwargs))
        return results

    def report_last_fault(self) -> None:
        """Report a fault that came too near the end of the run for a restart."""
        if self._fault:
            self._faults.report(self._fault, "The run was ending.")

    def _count(self, ids: Array) -> None:
        """Called only until the envs have shown that they work, since it slows a cheap step."""
        self._steps += len(ids)
        status = self.slots.status[ids]
        if status.max(initial=0) > 1 and (status[status & ENV_CONTINUES == 0] & ENDED).any():
            self._restart_policy.note_episode_end(self._steps)
        self._is_counting = not self._restart_policy.has_worked(self._steps, len(self._instances))

    def _fail(self, error: EnvError | SystemExit) -> None:
        if isinstance(error, SystemExit):
            problem = f"it called sys.exit({error.code!r})"
            self._fault, self._cause = (
                Fault(Fault.DIED, problem, None, user_traceback(error)),
                None,
            )
        elif error.__cause__ is None or isinstance(error.__cause__, bdb.BdbQuit):
            raise error  # Bad data would only come again, and a debugger's user wants to leave.
        else:
            self._fault, self._cause = Fault.of(error), error.__cause__
        self._due_at = perf_counter() + self._restart_policy.add_fault(
            self._steps, len(self._instances)
        )
        self._steps, self._is_counting = 0, True

    def _await_instances(self) -> Array:
        ids = _NONE
        while self._fault:
            ids = self._restart_if_due()
        return ids

    def _restart_if_due(self) -> Array:
        """Count the fault after the delay, so that a signal to the whole job is not counted."""
        assert self._fault is not None
        if (left := self._due_at - perf_counter()) > 0:
            time.sleep(min(left, _MAX_SLEEP))
            return _NONE
        fault = with_instance(self._fault, self._instances)
        if reason := self._restart_policy.reason_to_give_up(fault):
            failure = fault.error(reason)
            raise failure from self._cause or failure.__cause__
        self._faults.report(fault, "Restarting the env.")
        self.restarts += 1
        self._fault = self._cause = None
        try:
            ready = self._make_instances()
        except (EnvError, SystemExit) as error:
            self._fail(error)
            return _NONE
        status = np.full_like(self.slots.status, STEP_DROPPED)  # For empty agent slots too.
        status[ready] |= self.slots.status[ready]
        self.slots.status[:] = status
        return np.arange(len(status), dtype=np.int64)

    def _make_instances(self) -> Array:
        reset_seconds = self.reset_seconds
        self._env_factory.remake()
        self._envs = self._start(self.slots)
        self._earlier_reset_seconds = reset_seconds
        seed = instance_seed(self._seed, self.restarts)  # Or the fault could repeat.
        if self._calls:  # They may need an episode, and must affect the first real one.
            self._envs.reset(seed)
            for name, args, kwargs in self._calls:
                self._envs.call(name, *args, **kwargs)
        return self._envs.reset(seed)
