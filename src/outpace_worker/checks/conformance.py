"""What every env must do to be trained on, as checks that run where it lives.

Each raises if the env fails it, and returns a reason if it does not apply.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable

import numpy as np

from outpace_worker.checks.determinism import NEVER_REPEATS, seeding, step_all
from outpace_worker.checks.sanity import CheckUp
from outpace_worker.envs.actions import UNBOUNDED, idle_action
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.observations import not_finite, out_of_bounds
from outpace_worker.envs.slots import READY
from outpace_worker.errors import EnvError, blame
from outpace_worker.ipc import protocol

_ROUND_SECONDS, _MOST_ROUNDS = 0.5, 30
_FEW_STEPS = 8


class Checks:
    def __init__(self, env_factory: EnvFactory, show_life: Callable[[bytes], None]) -> None:
        self._env_factory, self._show_life = env_factory, show_life

    def returns_what_its_spaces_say(self) -> None:
        seen = self._played(lambda seen: seen["steps"] > _FEW_STEPS)
        for stray in seen["strays"]:
            if not math.isfinite(stray["value"]):
                raise EnvError(not_finite(stray["name"], stray["value"]))
            raise EnvError(out_of_bounds(*(stray[key] for key in ("name", "value", "low", "high"))))
        for warning in seen["warnings"]:
            raise EnvError(warning)

    def ends_an_episode_and_begins_another(self) -> str | None:
        seen = self._played(lambda seen: seen["episodes"] > 1)
        if seen["episodes"]:
            return None
        if self._env_factory.episode_limit:
            return f"its limit of {self._env_factory.episode_limit:g} steps is too far off"
        raise EnvError(
            f"no episode ended in {seen['steps']:,} random steps. Return terminated or truncated, "
            "or give --set max_episode_steps=N."
        )

    def can_be_reset_at_any_time(self) -> None:
        envs = self._fresh()
        for steps in (0, 1, _FEW_STEPS):
            for _ in range(steps):
                step_all(envs, idle_action(envs.spec))
            envs.reset(0)
            if not (envs.slots.status & READY).any():
                raise EnvError("after a reset it has no observation to act on.")

    def takes_actions_at_their_bounds(self) -> None:
        envs = self._fresh()
        for end in ("low", "high"):
            row = np.array([x for field in envs.spec.actions for x in getattr(field, end)])
            step_all(envs, np.where(np.abs(row) < UNBOUNDED, row, idle_action(envs.spec)))

    def repeats_itself_with_a_seed(self) -> str | None:
        verdict = seeding(self._env_factory, 4 * _FEW_STEPS, self._show_life)
        if verdict == NEVER_REPEATS:
            raise EnvError(
                "the same seed and actions gave two different episodes. Draw only from a "
                "generator that reset(seed=) seeds."
            )
        return None if verdict else "its simulator cannot be seeded anew"

    def draws_a_picture(self) -> str | None:
        env = self._env_factory.made[0]
        if getattr(env, "render_mode", None) != "rgb_array" or self._env_factory.ticks_together:
            return "its render_mode is not rgb_array: try --env-arg render_mode=rgb_array"
        self._fresh()
        frame = np.asarray(_calling(env.render, "render()"))
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise EnvError(
                f"render() gave {frame.dtype} of shape {frame.shape}. Return bytes, by height, "
                "width and the three colours."
            )
        return None

    def can_be_closed(self) -> None:
        with contextlib.suppress(SystemExit):
            _calling(getattr(self._env_factory.made[0], "close", lambda: None), "close()")

    def _fresh(self) -> Any:
        self._show_life(protocol.FIRST_RESET)
        envs = self._env_factory.over(slice(1))
        envs.reset(0)
        return envs

    def _played(self, is_enough: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        check_up = CheckUp(self._env_factory, self._show_life)
        for _ in range(_MOST_ROUNDS):
            seen = check_up.go_on(_ROUND_SECONDS)
            if seen["fault"]:
                raise seen["fault"].error()
            if is_enough(seen):
                break
        return seen


NAMES = [name for name in vars(Checks) if not name.startswith("_")]  # The last leaves it closed.


def _calling(method: Callable[[], Any], name: str) -> Any:
    try:
        return method()
    except Exception as error:
        raise blame(error, name, 0) from error
