"""Run the same episode twice, to test whether the env is deterministic."""

from __future__ import annotations

from itertools import cycle
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.masks import replace_invalid_actions
from outpace_worker.envs.slots import ENDED, READY, Slots
from outpace_worker.ipc import protocol

REPEATS, REPEATS_IF_GLOBALS_SEEDED, NEVER_REPEATS = "repeats", "repeats with help", "never repeats"
_MAX_VALUES = 4096
_ACTION_ROWS = 331


def step_all(envs: Any, row: np.ndarray[Any, Any]) -> None:
    """Step every trajectory of a runner with the same action."""
    ids = np.arange(len(envs.slots.status), dtype=np.int64)
    envs.step(ids, replace_invalid_actions(envs, ids, np.tile(row, (len(ids), 1))))


class RepeatedEpisode:
    """Runs the first instance with the same seed and actions each time that it is called."""

    def __init__(
        self, env_factory: EnvFactory, steps: int, heartbeat: Callable[[bytes], None]
    ) -> None:
        self.envs, self._heartbeat = env_factory.serial_runner(env_factory.made[:1]), heartbeat
        self.envs.autoreset = False
        self._rows = random_rows(env_factory.spec.actions, steps, seed=1)

    def __call__(self) -> np.ndarray[Any, Any]:
        """Return a row of observations and rewards for the reset and for each step."""
        self._heartbeat(protocol.FIRST_RESET)
        self.envs.begin(0, seed=1)
        self.envs.slots.reward[:] = 0.0
        states = [self._state()]
        for row in self._rows:
            if not (self.envs.slots.status & READY).any():
                break
            step_all(self.envs, row)
            states.append(self._state())
        return np.array(states)

    def _state(self) -> np.ndarray[Any, Any]:
        slots = self.envs.slots
        return np.concatenate([_sample_of_obs(slots), slots.reward * (slots.status != 0)])


class RandomTransitions:
    """Takes random steps one at a time, for a test that interleaves them with another process."""

    def __init__(self, env_factory: EnvFactory, seed: int) -> None:
        self._envs = env_factory.first_runner()
        self._rows = cycle(random_rows(env_factory.spec.actions, _ACTION_ROWS, seed))
        self._envs.reset(seed)

    def step(self) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Return the inputs (obs, action) and the effects (next obs, change, ending, reward)."""
        slots, row = self._envs.slots, next(self._rows)
        # After an episode ends, the action is for the next one's first observation.
        slots.status &= READY
        obs = _sample_of_obs(slots)
        step_all(self._envs, row)
        next_obs, endings = _sample_of_obs(slots), slots.status & ENDED
        effects = next_obs, next_obs - obs, endings, slots.reward
        return np.concatenate([obs, row]), np.concatenate(effects)


def _sample_of_obs(slots: Slots) -> np.ndarray[Any, Any]:
    """Return some values of the latest observation, or of the final one if the episode ended."""
    has_ended, has_reported, parts = slots.status & ENDED != 0, slots.status != 0, []
    for current, final in zip(slots.current.arrays, slots.final.arrays):
        rows = np.where(has_ended, final.T, current.T) * has_reported
        parts.append(rows.ravel()[:: 1 + rows.size // _MAX_VALUES])
    return np.concatenate(parts)


def same(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=True)


def seeding(env_factory: EnvFactory, steps: int, heartbeat: Callable[[bytes], None]) -> str | None:
    """Return a verdict, or None if the env cannot be seeded again.

    REPEATS_IF_GLOBALS_SEEDED means that the env repeats only if the global generators are seeded
    too, as they are in training.
    """
    if env_factory.steps_as_batch or (
        env_factory.adapter and not env_factory.adapter.accepts_reset_seed
    ):
        return None
    episode = RepeatedEpisode(env_factory, steps, heartbeat)
    for seed_all, verdict in ((False, REPEATS), (True, REPEATS_IF_GLOBALS_SEEDED)):
        episode.envs.instances[0].seed_all_generators = seed_all
        if same(episode(), episode()):
            return verdict
    return NEVER_REPEATS
