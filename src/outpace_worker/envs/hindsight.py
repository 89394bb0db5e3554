"""Hindsight experience replay (arXiv 1707.01495): each step's reward for goals reached later.

This runs beside the env, because only the env can compute the reward, and it may need the step's
`info` to do so.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.actions import has_unbounded_action
from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.compat import HINDSIGHT, EnvAdapter, method_of
from outpace_worker.errors import EnvError, raise_env_error
from outpace_worker.spec import Spec, spans

GOALS_PER_STEP = 4
_PATHS = ("achieved_goal",), ("desired_goal",)


def has_goals(env: Any, spec: Spec) -> bool:
    shapes = [field.shape for field in spec.env_vectors if field.path in _PATHS]
    has_goal_fields = len(shapes) == 2 and shapes[0] == shapes[1]
    # No algorithm with a replay takes an unbounded action.
    return (
        has_goal_fields
        and not has_unbounded_action(spec)
        and method_of(env, "compute_reward") is not None
    )


def goal_spans(spec: Spec) -> tuple[slice, slice]:
    """Return the slices of the achieved and the desired goal in the observation vector."""
    by_path = dict(zip((field.path for field in spec.vectors), spans(spec.vectors)))
    return by_path[_PATHS[0]], by_path[_PATHS[1]]


class GoalEnvAdapter(EnvAdapter):
    """Adds to an episode's final `info`, for each step, a few later goals and their rewards."""

    def __init__(self, env: Any, spec: Spec, repeat: int, tick_limit: int | None) -> None:
        super().__init__(env, spec, repeat, tick_limit)
        self._achieved: list[Any] = []  # The achieved goal after each tick.
        self._infos: list[Any] = []
        self._last_achieved: Any = None
        self._rng = np.random.RandomState(0)
        self._takes_batches: dict[str, bool] = {}

    def reset(self, seed: int | None = None) -> Any:
        self._achieved, self._infos = [], []
        if seed is not None:
            self._rng.seed(seed)
        obs = super().reset(seed)
        self._record_achieved(obs)
        return obs

    def _tick(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        obs, reward, terminated, truncated, info = super()._tick(action)
        self._record_achieved(obs)
        self._achieved.append(self._last_achieved)
        self._infos.append(dict(info or {}))
        if terminated or truncated:
            info = {**self._infos[-1], HINDSIGHT: self._relabel(bool(terminated))}
        return obs, reward, terminated, truncated, info

    def _record_achieved(self, obs: Any) -> None:
        """Skip a missing goal: a terminal step needs none, and the writer reports any other."""
        with contextlib.suppress(TypeError, ValueError, LookupError):
            achieved = np.array(to_numpy(obs["achieved_goal"]))
            if np.isfinite(achieved).all():
                self._last_achieved = achieved

    def _relabel(self, terminated: bool) -> dict[str, Any]:
        achieved, ticks = np.array(self._achieved), len(self._achieved)
        first_ticks = np.arange(0, ticks, self._repeat)
        last_ticks = np.append(first_ticks[1:], ticks) - 1
        later = self._rng.randint(
            np.arange(len(first_ticks))[:, None],
            len(first_ticks),
            (len(first_ticks), GOALS_PER_STEP),
        )
        goals = achieved[last_ticks[later]][np.arange(ticks) // self._repeat]
        pairs = achieved.repeat(GOALS_PER_STEP, axis=0), goals.reshape(-1, *achieved.shape[1:])
        infos = np.empty(ticks, object)
        infos[:] = self._infos
        args = (*pairs, infos.repeat(GOALS_PER_STEP))

        rewards = self._call_goal_method("compute_reward", *args).reshape(ticks, -1)
        if not np.isfinite(rewards).all():
            raise EnvError("compute_reward() gave a reward that is not finite. Return numbers.")
        ends = np.zeros(rewards.shape, bool)
        ends[-1] = terminated
        if method_of(self.env, "compute_terminated"):
            ends = self._call_goal_method("compute_terminated", *args).reshape(ticks, -1) != 0
        return {
            "goal": later.tolist(),
            "reward": np.add.reduceat(rewards, first_ticks).tolist(),
            "terminated": np.logical_or.reduceat(ends, first_ticks).tolist(),
        }

    def _call_goal_method(self, name: str, *args: Any) -> np.ndarray[Any, Any]:
        """Call the method once per goal, until a batched call has given the same results."""
        method = method_of(self.env, name)
        try:
            if self._takes_batches.get(name):
                return _floats(method(*args))
            one_by_one = np.array([_floats(method(*one)).item() for one in zip(*args)])
        except Exception as error:
            raise_env_error(error, f"{name}()", None)
        if name not in self._takes_batches and np.ptp(one_by_one):
            self._takes_batches[name] = _batch_matches(one_by_one, method, args)
        return one_by_one


def _floats(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(to_numpy(value), np.float64)


def _batch_matches(expected: np.ndarray[Any, Any], method: Callable[..., Any], args: Any) -> bool:
    try:
        result = _floats(method(*args))
    except Exception:  # The method does not accept batches.
        return False
    return result.size == expected.size and np.allclose(result.ravel(), expected)
