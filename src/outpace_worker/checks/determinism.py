"""Play the same episode again, to see whether it comes out the same."""

from __future__ import annotations

from itertools import cycle
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.masks import permitted
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, READY, Slots
from outpace_worker.ipc import protocol

REPEATS, REPEATS_WITH_HELP, NEVER_REPEATS = "repeats", "repeats with help", "never repeats"
_MOST_PIXELS = 4096
_ACTIONS = 331


def step_all(envs: Any, row: np.ndarray[Any, Any]) -> None:
    """One copy, with the same action for each of its agents."""
    ids = np.arange(len(envs.slots.status), dtype=np.int64)
    envs.step(ids, permitted(envs, ids, np.tile(row, (len(ids), 1))))


class RepeatedEpisode:
    """The first copy, with one seed and the same actions each time."""

    def __init__(
        self, env_factory: EnvFactory, steps: int, show_life: Callable[[bytes], None]
    ) -> None:
        envs = env_factory.over(slice(1))
        assert isinstance(envs, SerialRunner)
        self.envs, self._show_life = envs, show_life
        self.envs.autoreset = False
        self._rows = random_rows(env_factory.spec.actions, steps, seed=1)

    def __call__(self) -> np.ndarray[Any, Any]:
        """A row of what was observed and paid, for the reset and for each step."""
        self._show_life(protocol.FIRST_RESET)
        self.envs.begin(0, seed=1)
        self.envs.slots.reward[:] = 0.0
        seen = [self._state()]
        for row in self._rows:
            if not (self.envs.slots.status & READY).any():
                break
            step_all(self.envs, row)
            seen.append(self._state())
        return np.array(seen)

    def _state(self) -> np.ndarray[Any, Any]:
        slots = self.envs.slots
        return np.concatenate([_observed(slots), slots.reward * (slots.status != 0)])


class Transitions:
    """The first copy's random steps, one at a time, for a test that involves another process."""

    def __init__(self, env_factory: EnvFactory, seed: int) -> None:
        self._envs = env_factory.over(slice(1))
        self._rows = cycle(random_rows(env_factory.spec.actions, _ACTIONS, seed))
        self._envs.reset(seed)

    def step(self) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """The observation and the action; and the next observation, its change and the reward."""
        slots, row = self._envs.slots, next(self._rows)
        slots.status &= READY  # After an ending, the action is for the new episode's observation.
        before = _observed(slots)
        step_all(self._envs, row)
        after, endings = _observed(slots), slots.status & ENDED
        effects = after, after - before, endings, slots.reward
        return np.concatenate([before, row]), np.concatenate(effects)


def _observed(slots: Slots) -> np.ndarray[Any, Any]:
    """A sample of the latest observation's numbers, which after an ending is the final one."""
    has_ended, has_reported, parts = slots.status & ENDED != 0, slots.status != 0, []
    for current, final in zip(slots.current.arrays, slots.final.arrays):
        rows = np.where(has_ended, final.T, current.T) * has_reported
        parts.append(rows.ravel()[:: 1 + rows.size // _MOST_PIXELS])
    return np.concatenate(parts)


def same(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=True)


def seeding(env_factory: EnvFactory, steps: int, show_life: Callable[[bytes], None]) -> str | None:
    """The help is to seed every generator within reach, as training does."""
    if env_factory.ticks_together or (env_factory.adapter and not env_factory.adapter.takes_seeds):
        return None
    replay = RepeatedEpisode(env_factory, steps, show_life)
    for is_helped, verdict in ((False, REPEATS), (True, REPEATS_WITH_HELP)):
        replay.envs.instances[0].seeds_all = is_helped
        if same(replay(), replay()):
            return verdict
    return NEVER_REPEATS
