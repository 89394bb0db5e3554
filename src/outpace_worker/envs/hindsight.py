"""Hindsight (arXiv 1707.01495): ask what each step would have paid for a goal reached later.

It is asked here because only the env can say, and it may need that step's `info` to.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.compat import HINDSIGHT, EnvAdapter, method_of
from outpace_worker.errors import EnvError, blame
from outpace_worker.spec import Spec, spans

GOALS_A_STEP = 4
_PATHS = ("achieved_goal",), ("desired_goal",)


def has_goals(env: Any, spec: Spec) -> bool:
    shapes = [field.shape for field in spec.sensed_vectors if field.path in _PATHS]
    is_shaped = len(shapes) == 2 and shapes[0] == shapes[1]
    return is_shaped and method_of(env, "compute_reward") is not None


def goal_spans(spec: Spec) -> tuple[slice, slice]:
    """Where the achieved and the desired goal lie in the observation vector."""
    found = dict(zip((field.path for field in spec.vectors), spans(spec.vectors)))
    return found[_PATHS[0]], found[_PATHS[1]]


class GoalEnvAdapter(EnvAdapter):
    """An episode's last `info` gains, for each step, a few later steps and what they would pay."""

    def __init__(self, env: Any, spec: Spec, repeat: int, tick_limit: int | None) -> None:
        super().__init__(env, spec, repeat, tick_limit)
        self._achieved: list[Any] = []  # After each tick.
        self._infos: list[Any] = []
        self._last_achieved: Any = None
        self._rng = np.random.RandomState(0)
        self._takes_batches: dict[str, bool] = {}

    def reset(self, seed: int | None = None) -> Any:
        self._achieved, self._infos = [], []
        if seed is not None:
            self._rng.seed(seed)
        observation = super().reset(seed)
        self._note_achieved(observation)
        return observation

    def _tick(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        observation, reward, terminated, truncated, info = super()._tick(action)
        self._note_achieved(observation)
        self._achieved.append(self._last_achieved)
        self._infos.append(dict(info or {}))
        if terminated or truncated:
            info = {**self._infos[-1], HINDSIGHT: self._relabelled(bool(terminated))}
        return observation, reward, terminated, truncated, info

    def _note_achieved(self, observation: Any) -> None:
        """A terminated step need not have a goal. For any other, the writer says what is wrong."""
        with contextlib.suppress(TypeError, ValueError, LookupError):
            achieved = np.array(to_numpy(observation["achieved_goal"]))
            if np.isfinite(achieved).all():
                self._last_achieved = achieved

    def _relabelled(self, terminated: bool) -> dict[str, Any]:
        achieved, ticks = np.array(self._achieved), len(self._achieved)
        firsts = np.arange(0, ticks, self._repeat)  # Each step's first tick,
        lasts = np.append(firsts[1:], ticks) - 1  # and its last.
        later = self._rng.randint(
            np.arange(len(firsts))[:, None], len(firsts), (len(firsts), GOALS_A_STEP)
        )
        goals = achieved[lasts[later]][np.arange(ticks) // self._repeat]
        pairs = achieved.repeat(GOALS_A_STEP, axis=0), goals.reshape(-1, *achieved.shape[1:])
        infos = np.empty(ticks, object)
        infos[:] = self._infos
        asked = (*pairs, infos.repeat(GOALS_A_STEP))

        rewards = self._ask("compute_reward", *asked).reshape(ticks, -1)
        if not np.isfinite(rewards).all():
            raise EnvError("compute_reward() gave a reward that is not finite. Return numbers.")
        ends = np.zeros(rewards.shape, bool)
        ends[-1] = terminated
        if method_of(self.env, "compute_terminated"):
            ends = self._ask("compute_terminated", *asked).reshape(ticks, -1) != 0
        return {
            "goal": later.tolist(),
            "reward": np.add.reduceat(rewards, firsts).tolist(),
            "terminated": np.logical_or.reduceat(ends, firsts).tolist(),
        }

    def _ask(self, name: str, *asked: Any) -> np.ndarray[Any, Any]:
        """All at once, if the first time that gave what asking one at a time does."""
        method = method_of(self.env, name)
        try:
            if self._takes_batches.get(name):
                return _floats(method(*asked))
            singly = np.array([_floats(method(*one)).item() for one in zip(*asked)])
        except Exception as error:
            raise blame(error, f"{name}()", None) from error
        if name not in self._takes_batches and np.ptp(singly):
            self._takes_batches[name] = _gives(singly, method, asked)
        return singly


def _floats(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(to_numpy(value), np.float64)


def _gives(expected: np.ndarray[Any, Any], method: Callable[..., Any], asked: Any) -> bool:
    try:
        found = _floats(method(*asked))
    except Exception:  # It was written for one goal.
        return False
    return found.size == expected.size and np.allclose(found.ravel(), expected)
