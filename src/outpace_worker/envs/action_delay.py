"""`action_delay=1`: an action takes effect one step late, and is observed while it is pending."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.envs.actions import idle_action
from outpace_worker.envs.runner import Runner
from outpace_worker.envs.slots import ENDED


class DelayedRunner:
    """Wraps a runner, and applies each action one step after it was chosen."""

    def __init__(self, envs: Runner) -> None:
        self.inner = envs
        self.spec, self.slots, self.call = envs.spec, envs.slots, envs.call
        self._idle = idle_action(envs.spec)
        self._pending = np.tile(self._idle, (len(envs.slots.status), 1))
        self._pending_in_obs = envs.slots.current.vector[:, -len(self._idle) :]
        self._pending_in_final_obs = envs.slots.final.vector[:, -len(self._idle) :]

    @property
    def reset_seconds(self) -> float:
        return self.inner.reset_seconds

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        reported = self.inner.reset(seed)
        self._pending_in_obs[:] = self._pending[:] = self._idle
        return reported

    def begin(self, instance: int, seed: int | None) -> None:
        self.inner.begin(instance, seed)
        trajectories = slice(instance * self.spec.agents, (instance + 1) * self.spec.agents)
        self._pending_in_obs[trajectories] = self._pending[trajectories] = self._idle

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        due = self._pending[ids]
        self._pending[ids] = rows
        reported = self.inner.step(ids, due)
        ended = reported[self.slots.status[reported] & ENDED != 0]
        self._pending_in_final_obs[ended] = self._pending[ended]
        self._pending[ended] = self._idle
        self._pending_in_obs[reported] = self._pending[reported]
        return reported


def undelayed(envs: Runner | DelayedRunner) -> Runner:
    return envs.inner if isinstance(envs, DelayedRunner) else envs
