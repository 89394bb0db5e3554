"""Merge the user's settings. An option overrides `--set`, which overrides the config file."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from outpace.config import files, mlagents, simulators, stored
from outpace.config.schema import Settings, parse
from outpace_worker.errors import UsageError, printable

# Starts a Unity player with these settings, and returns its `behavior`: a name, or several.
FindBehavior = Callable[[Settings], str | list[str]]

LIMITS = ("steps", "time", "until_return")

log = logging.getLogger("outpace")


def overlay(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings. Env arguments are merged one by one."""
    merged = base | overrides
    merged.pop("env_args", None)
    if env_args := base.get("env_args", {}) | overrides.get("env_args", {}):
        merged["env_args"] = env_args
    return merged


def without_overridden(policies: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    """A setting that the user gives for the whole run replaces each policy's earlier one."""
    return {n: {k: x for k, x in own.items() if k not in keys} for n, own in policies.items()}


def has_limit(settings: dict[str, Any]) -> bool:
    return any(settings.get(limit) is not None for limit in LIMITS)


def overlay_on_file(
    path: Path, overrides: dict[str, Any], find_behavior: FindBehavior, keep_file_limits: bool
) -> dict[str, Any]:
    """Read a config file, either Outpace's or an ML-Agents trainer file, and apply `overrides`."""
    data = files.read(path, allow_duplicate_keys=True)  # ML-Agents allows them.
    if not data:
        log.warning("%s", printable(f"{path} holds no settings. Has it been saved?"))
    if mlagents.is_trainer_file(data):
        settings = _from_trainer_file(path, data, overrides, find_behavior)
    else:
        settings = stored.read(path)
    if has_limit(overrides) and not keep_file_limits:
        # Otherwise a limit in the file could end the run before the one that the user asked for.
        settings = {key: value for key, value in settings.items() if key not in LIMITS}
    if policies := settings.get("policy_settings"):
        settings["policy_settings"] = without_overridden(policies, overrides)
    return overlay(settings, overrides)


def _from_trainer_file(
    path: Path, data: dict[str, Any], overrides: dict[str, Any], find_behavior: FindBehavior
) -> dict[str, Any]:
    env, env_args = overrides.get("env") or mlagents.env_of(data), overrides.get("env_args", {})
    is_unity = simulators.prefix_of(env) == "unity"
    # The Unity editor is not asked, because the user would have to press Play twice.
    can_ask_player = is_unity and not simulators.max_instances(env)
    chosen_args: dict[str, Any] = {}

    def choose_behaviors(names: list[str]) -> list[str]:
        if "behavior" in env_args:
            return _listed(env_args["behavior"])
        if can_ask_player and (len(names) > 1 or mlagents.has_a_default(data)):
            player = {"env": env, "python": overrides.get("python"), "seed": 0}
            args = {"env_args": env_args | {"graphics": False}}
            found = _listed(find_behavior(Settings.of(player | args)))
        elif len(names) == 1 or (is_unity and mlagents.is_current_format(data)):
            found = names
        else:
            fix = "Pick one with --env-arg behavior=NAME" if is_unity else "Keep only this env's"
            raise UsageError(f"The trainer file has settings for {', '.join(names)}. {fix}.")
        if is_unity:
            chosen_args["behavior"] = found if len(found) > 1 else found[0]
        return found

    algo = overrides.get("algo")
    settings, ignored, mapped = mlagents.translate(data, algo, is_unity, choose_behaviors)
    if mapped:
        lines = [f"Done in Outpace's own way, from {path}:", *(f"  {line}" for line in mapped)]
        log.info("%s", "\n".join(map(printable, lines)))
    if ignored:
        log.warning("%s", printable(f"Not honoured in {path}: {', '.join(ignored)}."))
    uses_max_steps = "steps" in settings and "steps" not in overrides
    if is_unity and uses_max_steps and not mlagents.is_current_format(data):
        log.warning(
            "max_steps is read as the steps of all agents together. In 2019 it counted the env's "
            "steps. To train as long as then, set --steps to max_steps times the number of agents."
        )
    settings = parse(settings | {"env": env}, f" (from ML-Agents' {path})")
    return overlay({"env_args": chosen_args}, settings)


def _listed(names: Any) -> list[str]:
    return list(map(str, names if isinstance(names, list | tuple) else [names]))
