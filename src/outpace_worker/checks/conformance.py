"""The checks of `outpace check`, which run in the env's process.

Each check raises if the env fails it, and returns a reason if it does not apply. The command prints
the method names.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable

import numpy as np

from outpace_worker.checks.determinism import NEVER_REPEATS, seeding, step_all
from outpace_worker.checks.sanity import SanityCheck
from outpace_worker.envs.actions import UNBOUNDED, idle_action
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.observation_checks import not_finite, out_of_bounds
from outpace_worker.envs.slots import READY
from outpace_worker.errors import EnvError, raise_env_error
from outpace_worker.ipc import protocol

_ROUND_SECONDS, _MAX_ROUNDS = 0.5, 30
_FEW_STEPS = 8


class ConformanceChecks:
    def __init__(self, env_factory: EnvFactory, heartbeat: Callable[[bytes], None]) -> None:
        self._env_factory, self._heartbeat = env_factory, heartbeat

    def returns_what_its_spaces_say(self) -> None:
        findings = self._step_until(lambda findings: findings["steps"] > _FEW_STEPS)
        for bad in findings["bad_values"]:
            if not math.isfinite(bad["value"]):
                raise EnvError(not_finite(bad["name"], bad["value"]))
            raise EnvError(out_of_bounds(*(bad[key] for key in ("name", "value", "low", "high"))))
        for warning in findings["warnings"]:
            raise EnvError(warning)

    def ends_an_episode_and_begins_another(self) -> str | None:
        findings = self._step_until(lambda findings: findings["episodes"] > 1)
        if findings["episodes"]:
            return None
        if self._env_factory.episode_limit:
            return f"its limit of {self._env_factory.episode_limit:g} steps is too far off"
        raise EnvError(
            f"no episode ended in {findings['steps']:,} random steps. Return terminated or "
            "truncated, or give --set max_episode_steps=N."
        )

    def can_be_reset_at_any_time(self) -> None:
        envs = self._reset_runner()
        for steps in (0, 1, _FEW_STEPS):
            for _ in range(steps):
                step_all(envs, idle_action(envs.spec))
            envs.reset(0)
            if not (envs.slots.status & READY).any():
                raise EnvError("after a reset it has no observation to act on.")

    def takes_actions_at_their_bounds(self) -> None:
        envs = self._reset_runner()
        for bound in ("low", "high"):
            row = np.array([x for field in envs.spec.actions for x in getattr(field, bound)])
            step_all(envs, np.where(np.abs(row) < UNBOUNDED, row, idle_action(envs.spec)))

    def repeats_itself_with_a_seed(self) -> str | None:
        verdict = seeding(self._env_factory, 4 * _FEW_STEPS, self._heartbeat)
        if verdict == NEVER_REPEATS:
            raise EnvError(
                "the same seed and actions gave two different episodes. Draw only from a "
                "generator that reset(seed=) seeds."
            )
        return None if verdict else "its simulator cannot be seeded anew"

    def draws_a_picture(self) -> str | None:
        env = self._env_factory.made[0]
        if getattr(env, "render_mode", None) != "rgb_array" or self._env_factory.steps_as_batch:
            return "its render_mode is not rgb_array: try --env-arg render_mode=rgb_array"
        self._reset_runner()
        frame = np.asarray(_call_env(env.render, "render()"))
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise EnvError(
                f"render() gave {frame.dtype} of shape {frame.shape}. Return bytes, by height, "
                "width and the three colours."
            )
        return None

    def can_be_closed(self) -> None:
        with contextlib.suppress(SystemExit):
            _call_env(getattr(self._env_factory.made[0], "close", lambda: None), "close()")

    def _reset_runner(self) -> Any:
        self._heartbeat(protocol.FIRST_RESET)
        envs = self._env_factory.first_runner()
        envs.reset(0)
        return envs

    def _step_until(self, is_enough: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        check = SanityCheck(self._env_factory, self._heartbeat)
        for _ in range(_MAX_ROUNDS):
            findings = check.run(_ROUND_SECONDS)
            if findings["fault"]:
                raise findings["fault"].error()
            if is_enough(findings):
                break
        return findings


# The last check closes the env.
NAMES = [name for name in vars(ConformanceChecks) if not name.startswith("_")]


def _call_env(method: Callable[[], Any], name: str) -> Any:
    try:
        return method()
    except Exception as error:
        raise_env_error(error, name, 0)
