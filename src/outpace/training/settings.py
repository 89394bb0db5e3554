"""Gather all that the user set, from options, `--set` and a config file of ours or of ML-Agents."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from outpace.collect import factory
from outpace.config import files, mlagents, simulators, stored
from outpace.config.files import PathLike
from outpace.config.schema import Settings, parse
from outpace_worker.errors import UsageError, printable

Pairs = Mapping[str, Any] | Iterable[str]

LIMITS = ("steps", "time", "until_return")

log = logging.getLogger("outpace")


def merge_settings(
    config: PathLike | None,
    pairs: Pairs | None,
    env_arg: Pairs | None,
    options: dict[str, Any],
    *,
    merges_limits: bool = False,
) -> dict[str, Any]:
    """Options win over `--set`, which wins over the config file.

    A limit that is given replaces all of the file's, or one of those could end the run first.
    """
    given: dict[str, Any] = {}
    for layer in (
        parse(files.pairs(pairs, "--set")),
        parse({key: value for key, value in options.items() if value is not None}),
        {"env_args": files.pairs(env_arg, "--env-arg")},
    ):
        given = overlaid(given, layer)
    if config is not None:
        from_file = _from_file(Path(config).expanduser(), given)
        if not merges_limits and any(given.get(limit) is not None for limit in LIMITS):
            from_file = {key: value for key, value in from_file.items() if key not in LIMITS}
        given = overlaid(from_file, given)
    return simulators.with_absolute_args(given)


def overlaid(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Env arguments are merged one by one, and left out if there are none."""
    merged = under | over
    merged.pop("env_args", None)
    env_args = under.get("env_args", {}) | over.get("env_args", {})
    return merged | ({"env_args": env_args} if env_args else {})


def _from_file(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    data = files.read(path, allows_repeats=True)  # As ML-Agents does.
    if not data:
        log.warning("%s", printable(f"{path} holds no settings. Has it been saved?"))
    if not mlagents.is_trainer_file(data):
        return stored.read(path)
    given = {"env_args": {}} | given | {"env": given.get("env") or mlagents.env_of(data)}
    is_unity, chosen = simulators.prefix_of(given["env"]) == "unity", {}

    def which_behavior(names: list[str]) -> str:
        if "behavior" in given["env_args"]:
            return str(given["env_args"]["behavior"])
        is_clear = len(names) == 1 and not (mlagents.has_a_default(data) and _can_ask(given))
        chosen["behavior"] = names[0] if is_clear else _scenes_behavior(given, names)
        return chosen["behavior"]

    settings, ignored = mlagents.translate(data, given.get("algo"), is_unity, which_behavior)
    if ignored:
        log.warning("%s", printable(f"Not honoured in {path}: {', '.join(ignored)}."))
    if is_unity and "steps" in settings.keys() - given.keys() and not mlagents.is_of_today(data):
        log.warning(
            "max_steps is read as the steps of all agents together. In 2019 it counted the "
            "scene's: for as much training as then, give --steps that times the number of agents."
        )
    settings = parse(settings | {"env": given["env"]}, f" (from ML-Agents' {path})")
    return overlaid({"env_args": chosen if is_unity else {}}, settings)


def _can_ask(given: dict[str, Any]) -> bool:
    """Not the editor, which would need Play pressed twice."""
    env = given["env"]
    return simulators.prefix_of(env) == "unity" and not simulators.most_instances(env)


def _scenes_behavior(given: dict[str, Any], names: list[str]) -> str:
    """A file may cover many scenes, and only the player can say which this is."""
    if not _can_ask(given):
        is_unity = simulators.prefix_of(given["env"]) == "unity"
        fix = "Pick one with --env-arg behavior=NAME" if is_unity else "Keep the one for this env"
        raise UsageError(f"The trainer file has settings for {', '.join(names)}. {fix}.")
    args = given["env_args"] | {"graphics": False}
    looking = {"env": given["env"], "env_args": args, "python": given.get("python"), "seed": 0}
    with closing(factory.open_host(Settings.of(looking), "central")) as host:
        return str(host.resolved_env_args["behavior"])
