"""Fill in what the user left unset, from the env's spaces and never from its name."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from outpace.config import simulators
from outpace.config.algorithms import OFF_POLICY, require_served
from outpace.config.schema import Config, Settings, refuse_what_would_be_ignored
from outpace_worker.envs import atari
from outpace_worker.envs.factory import Preprocessing
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

ENVS = 8
_STEPS = 1_000_000
_FIRST_ROLLOUT = 256
_FEW_ACTIONS = 100  # With more, a small minibatch's gradient is mostly noise.
# For each stream in a rollout. With fewer, advantages would be mostly bootstrap; a replay joins
# rollouts up again, so there it only spreads the cost of an update's bookkeeping.
LEAST_STEPS_EACH = {"ppo": 16, "impala": 16, "sac": 2, "rainbow": 2}
# Gradient steps for each step, least and most, by algorithm and by whether there are images.
_UPDATE_RATIOS = {
    ("sac", False): (1 / 16, 1.0),
    ("sac", True): (1 / 8, 1.0),
    ("rainbow", False): (1 / 8, 2.0),
    ("rainbow", True): (1 / 8, 1.0),
}


def before_launch(parsed: Mapping[str, Any]) -> Settings:
    """The settings, with all that is needed to start the first env."""
    settings = Settings.of({"seed": secrets.randbelow(2**31), **parsed})
    refuse_what_would_be_ignored(settings)
    settings = settings.updated(**simulators.instances_for(settings))
    if (most := simulators.most_instances(settings.env)) and settings.envs is None:
        settings = settings.updated(envs=for_training(settings) or most)
    if settings.algo == "sac":
        settings = settings.updated(hindsight=settings.hindsight)
    if settings.steps is None and settings.time is None and settings.until_return is None:
        settings = settings.updated(steps=_STEPS)
    return settings


def resolve(user: Settings, spec: Spec, fixed_envs: int | None, is_atari: bool) -> Config:
    algo, given = user.algo, user.set_values()
    require_served(algo, spec)
    settings = _for_spaces(algo, spec, given) | asdict(Preprocessing())
    settings |= (atari.DEFAULTS if is_atari else {}) | given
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
        envs = math.ceil(ENVS / spec.usual_agents / workers) * workers  # As many in each.
        settings["envs"] = min(
            envs, max(settings["rollout_steps"], workers), for_training(user) or envs
        )
    if most and settings["envs"] > most:
        raise UsageError(f"{settings['envs']} envs is more than max_copies={most}. Change one.")
    least = LEAST_STEPS_EACH[algo] * settings["envs"] * spec.usual_agents
    if algo != "ppo":
        steps = given.get("rollout_steps") or max(settings["rollout_steps"], least)
        whole = {"minibatch": steps} if algo == "impala" else {}
        return Config.of(settings | whole | {"rollout_steps": steps, "first_rollout_steps": steps})
    if "rollout_steps" in given:
        settings.setdefault("first_rollout_steps", given["rollout_steps"])
    else:
        least = max(least, given.get("minibatch", 0))
        first = settings.setdefault("first_rollout_steps", max(_FIRST_ROLLOUT, least))
        settings["rollout_steps"] = max(settings["rollout_steps"], first)
    if "minibatch" not in given:
        settings["minibatch"] = min(settings["minibatch"], settings["rollout_steps"])
    elif settings["minibatch"] > settings["rollout_steps"]:
        raise UsageError(
            f"minibatch={settings['minibatch']} is more than rollout_steps="
            f"{settings['rollout_steps']}, which counts the steps of all envs together. Change one."
        )
    return Config.of(settings)


def for_training(settings: Settings) -> int | None:
    """Of `max_copies`, all but one for evaluation, if that leaves any."""
    most = settings.max_copies
    return most - 1 if most and most > 1 and settings.eval_every else most


def update_ratios(config: Config, spec: Spec) -> tuple[float, float]:
    """The least and the most gradient steps for each step."""
    if config.algo not in OFF_POLICY:
        return (config.epochs / config.minibatch,) * 2
    if config.update_ratio:
        return config.update_ratio, config.update_ratio
    least, most = _UPDATE_RATIOS[config.algo, bool(spec.images)]
    return least, least if config.deterministic else most


def _for_spaces(algo: str, spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any]
    if algo in OFF_POLICY and spec.images:
        hidden = (256, 256) if algo == "sac" else (256,)
        return {"hidden": hidden, "learning_rate": 5e-4, "rollout_steps": 64, "minibatch": 64}
    if algo in OFF_POLICY:
        settings = {"hidden": (128, 128), "learning_rate": 3e-3, "rollout_steps": 64}
        # Few and large updates teach SAC as much as many small ones, in less time.
        own = {"minibatch": 512, "target_rate": 0.08} if algo == "sac" else {"minibatch": 128}
        return settings | own
    # A Gaussian's entropy has no top, so a bonus for it would only push actions past their bounds.
    settings = {"entropy": 0.0 if spec.continuous_size else 0.01}
    if spec.images:
        settings |= {"hidden": (128,) if spec.vectors else (), "learning_rate": 2.5e-4}
        settings |= {"rollout_steps": 1024, "minibatch": 64, "epochs": 4, "memory_size": 128}
    else:
        settings |= {"hidden": (64, 64), "learning_rate": 1e-3}
        settings |= {"rollout_steps": 2048, "minibatch": 256, "epochs": 8}
        if given.get("recurrent"):  # Its gradient steps are far dearer.
            settings["epochs"] = 4
        elif algo == "ppo" and given.get("encoder") is None:
            # Many small steps teach the most, and only compiled code makes them cheap.
            if 0 < spec.continuous_size <= _FEW_ACTIONS:
                settings |= {"learning_rate": 5e-4, "minibatch": 64, "epochs": 10}
            elif spec.action_size <= _FEW_ACTIONS:
                settings |= {"minibatch": 64, "epochs": 4}
    if algo == "impala":
        settings |= {"rollout_steps": 128, "epochs": 1, "max_policy_lag": 32}
        settings["learning_rate"] *= 2
    return settings
