"""Fill in the settings that the user left unset. They depend on the env's spaces, not its name."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from outpace.config import algorithms, simulators
from outpace.config.algorithms import AUTO, Algorithm
from outpace.config.schema import (
    POLICY_KEYS,
    Config,
    Settings,
    applies,
    refuse_what_would_be_ignored,
)
from outpace_worker.envs import atari
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.errors import UsageError, suggest
from outpace_worker.spec import Spec

ENVS = 8
_STEPS = 1_000_000
_FIRST_ROLLOUT_STEPS = 256
_STD_OF_A_CLONE = 0.25  # More noise would undo what it has cloned.


def before_launch(parsed: Mapping[str, Any]) -> Settings:
    """The settings, with the defaults that are needed to start the first env."""
    settings = Settings.of({"seed": secrets.randbelow(2**31), **parsed})
    refuse_what_would_be_ignored(settings)
    settings = settings.updated(**simulators.instances_for(settings))
    if (most := simulators.max_instances(settings.env)) and settings.envs is None:
        settings = settings.updated(envs=for_training(settings) or most)
    if settings.steps is None and settings.time is None and settings.until_return is None:
        settings = settings.updated(steps=_STEPS)
    return settings


def resolve(user: Settings, spec: Spec, fixed_envs: int | None, is_atari: bool) -> Config:
    """The settings with every default filled in. `fixed_envs` is the size of a ready-made env."""
    user = user.updated(algo=algos_for(user, spec)[0])
    algorithm, user_settings = user.algorithm, user.set_values()
    algorithms.require_accepted_actions(algorithm, spec)
    settings = algorithm.defaults(spec, user_settings)
    if user.imitates and applies("initial_std", user.algo):
        settings["initial_std"] = min(settings.get("initial_std", 1.0), _STD_OF_A_CLONE)
    settings |= asdict(Preprocessing(hindsight=user.may_relabel_goals))
    settings |= (atari.DEFAULTS if is_atari else {}) | user_settings
    settings.setdefault("adapt_horizon", user_settings.keys().isdisjoint({"gamma", "gae_lambda"}))
    envs = _env_count(user, spec, fixed_envs, settings["rollout_steps"])
    if user.max_copies and envs > user.max_copies:
        raise UsageError(f"{envs} envs is more than max_copies={user.max_copies}. Change one.")
    min_steps = algorithm.min_steps_per_env * envs * spec.usual_agents
    first_steps, steps = _rollout_sizes(algorithm, user_settings, settings, min_steps)
    settings |= {"envs": envs, "first_rollout_steps": first_steps, "rollout_steps": steps}
    if not applies("minibatch", user.algo):
        settings["minibatch"] = steps
    elif algorithm.splits_rollouts and settings["minibatch"] > steps:
        if "minibatch" in user_settings:
            raise UsageError(
                f"minibatch={user_settings['minibatch']} is more than rollout_steps={steps}, "
                "which counts the steps of all envs together. Change one."
            )
        settings["minibatch"] = steps
    return Config.of(settings)


def with_policy_settings(config: Config, user: Settings, spec: Spec) -> Config:
    """Fill in each policy's defaults, by its own spaces. Keep what differs from the run's."""
    given, specs = user.policy_settings or {}, dict(spec.policies)
    for name in given.keys() - specs.keys():
        raise UsageError(
            f"There are settings for the policy {name!r}.{suggest(name, specs)} "
            + (
                f"The run has {', '.join(specs)}."
                if specs
                else "This run has only one policy, so give them as the run's own settings."
            )
        )
    if specs and user.imitates:
        raise UsageError(
            f"An expert or demonstrations can teach only one policy, and the run has "
            f"{', '.join(specs)}. Leave them out."
        )
    resolved = {name: _policy_settings(config, user, name, own) for name, own in specs.items()}
    return config.updated(policy_settings=resolved) if specs else config


def _policy_settings(config: Config, user: Settings, name: str, spec: Spec) -> dict[str, Any]:
    given = (user.policy_settings or {}).get(name, {})
    algo = config.algo if given.get("algo", AUTO) == AUTO else given["algo"]
    refuse_what_would_be_ignored(Settings.of(given | {"algo": algo}))
    if config.algorithm.is_off_policy and not algorithms.get(algo).is_off_policy:
        raise UsageError(
            f"The policy {name} needs longer rollouts than {config.algorithm.title} takes. "
            f"Use --algo {algo}, and give the other policies algo={config.algo}."
        )
    shared = {key: value for key, value in user.set_values().items() if applies(key, algo)}
    of_the_run = {"algo": algo, "envs": config.envs, "rollout_steps": config.rollout_steps}
    own = resolve(Settings.of(shared | given | of_the_run), spec, None, False).all_values()
    return {
        key: own[key]
        for key in POLICY_KEYS
        if applies(key, algo) and (key in given or own[key] != getattr(config, key))
    }


def algos_for(user: Settings, spec: Spec) -> list[str]:
    """Those of `user.algos` that suit the env's spaces. If none does, they are all returned."""
    suitable = [name for name in user.algos if not algorithms.get(name).check_actions(spec)]
    relabelling = [name for name in suitable if spec.has_goals and applies("hindsight", name)]
    if spec.is_turn_based or len(spec.policy_names) > 1:  # A replay would hold old opponents.
        suitable = suitable[:1]
    return relabelling or suitable or user.algos


def may_change_horizon(config: Config, spec: Spec) -> bool:
    """A value that was edited in a run's config.yaml is the user's too."""
    gamma = config.algorithm.defaults(spec, {}).get("gamma", Settings.gamma)
    is_default = config.gamma == gamma and config.gae_lambda == Settings.gae_lambda
    return config.adapt_horizon and is_default


def for_training(settings: Settings) -> int | None:
    """How many of `max_copies` training may use. Evaluation needs one, if there are several."""
    most = settings.max_copies
    return most - 1 if most and most > 1 and settings.eval_every else most


def update_ratios(config: Config, spec: Spec) -> tuple[float, float]:
    """The least and the most gradient steps per env step."""
    default_ratios = config.algorithm.update_ratios
    if default_ratios is None:
        ratio = config.epochs / config.minibatch
        return ratio, ratio
    if config.update_ratio:
        return config.update_ratio, config.update_ratio
    least, most = default_ratios(spec)
    return least, least if config.deterministic else most


def _env_count(user: Settings, spec: Spec, fixed_envs: int | None, rollout_steps: int) -> int:
    if fixed_envs is not None and user.envs not in (None, fixed_envs):
        raise UsageError(
            f"envs is {user.envs}, but this env comes ready-made as {fixed_envs}. "
            "Leave envs unset, or give a function that makes one single env."
        )
    if chosen := fixed_envs or user.envs:
        return chosen
    workers = user.workers or 1
    envs = math.ceil(ENVS / spec.usual_agents / workers) * workers  # The same number per worker.
    return min(envs, max(rollout_steps, workers), for_training(user) or envs)


def _rollout_sizes(
    algorithm: Algorithm, user_settings: Mapping[str, Any], settings: Mapping[str, Any], least: int
) -> tuple[int, int]:
    """The steps in the first rollout, and in the largest one."""
    if steps := user_settings.get("rollout_steps"):
        return user_settings.get("first_rollout_steps", steps), steps
    if algorithm.splits_rollouts:
        least = max(least, user_settings.get("minibatch", 0))
    first = largest = settings["rollout_steps"]
    if "first_rollout_steps" in algorithm.settings:
        first = settings.get("first_rollout_steps", _FIRST_ROLLOUT_STEPS)
    first = user_settings.get("first_rollout_steps", max(first, least))
    return first, max(largest, first)
