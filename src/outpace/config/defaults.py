"""Fill in what the user left unset, from the env's spaces and never from its name."""

from __future__ import annotations

import math
import secrets
from dataclasses import asdict
from typing import Any

from outpace.config.schema import Config
from outpace_worker import atari
from outpace_worker.errors import UsageError
from outpace_worker.launch import Preprocessing
from outpace_worker.spec import Spec

ENVS = 8
_STEPS = 1_000_000
_FIRST_ROLLOUT = 256
LEAST_STEPS_EACH = 16  # For each env in a rollout; with fewer, advantages are mostly bootstrap.


def before_launch(given: dict[str, Any]) -> dict[str, Any]:
    """The settings, with all that is needed to start the first env."""
    settings = {"seed": secrets.randbelow(2**31), "env_args": {}} | given
    if all(settings.get(limit) is None for limit in ("steps", "time", "until_return")):
        settings["steps"] = _STEPS
    return settings


def resolve(given: dict[str, Any], spec: Spec, fixed_envs: int | None, is_atari: bool) -> Config:
    settings = _for_spaces(spec) | asdict(Preprocessing()) | (atari.DEFAULTS if is_atari else {})
    settings |= given
    most = given.get("max_copies")
    if fixed_envs is not None:
        if given.get("envs", fixed_envs) != fixed_envs:
            raise UsageError(
                f"envs is {given['envs']}, but this env comes ready-made as {fixed_envs}. "
                "Leave envs unset, or give a function that makes one single env."
            )
        settings["envs"] = fixed_envs
    elif "envs" not in given:
        workers = given.get("workers") or 1
        envs = math.ceil(ENVS / workers) * workers  # As many in each.
        settings["envs"] = min(envs, max(settings["rollout_steps"], workers), most or envs)
    if most and settings["envs"] > most:
        raise UsageError(f"{settings['envs']} envs is more than max_copies={most}. Change one.")
    if "rollout_steps" in given:
        settings.setdefault("first_rollout_steps", given["rollout_steps"])
    else:
        least = max(LEAST_STEPS_EACH * settings["envs"], given.get("minibatch", 0))
        first = settings.setdefault("first_rollout_steps", max(_FIRST_ROLLOUT, least))
        settings["rollout_steps"] = max(settings["rollout_steps"], first)
    if "minibatch" not in given:
        settings["minibatch"] = min(settings["minibatch"], settings["rollout_steps"])
    elif settings["minibatch"] > settings["rollout_steps"]:
        raise UsageError(
            f"minibatch={settings['minibatch']} is more than rollout_steps="
            f"{settings['rollout_steps']}, which counts the steps of all envs together. Change one."
        )
    return Config(**settings)


def _for_spaces(spec: Spec) -> dict[str, Any]:
    # A Gaussian's entropy has no top, so a bonus for it would only push actions past their bounds.
    settings: dict[str, Any] = {"entropy": 0.0 if spec.continuous_size else 0.01}
    if spec.images:
        settings |= {"hidden": (128,) if spec.vectors else (), "learning_rate": 2.5e-4}
        return settings | {"rollout_steps": 1024, "minibatch": 64, "epochs": 4}
    settings |= {"hidden": (64, 64), "learning_rate": 1e-3}
    return settings | {"rollout_steps": 2048, "minibatch": 256, "epochs": 8}
