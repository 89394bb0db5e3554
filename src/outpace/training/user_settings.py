"""Collect the user's settings from a command's options or a function's keywords.

The merge rules are in `config/merge.py`. This part is here because it may start a Unity player.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from outpace.collect import factory
from outpace.config import files, merge, simulators
from outpace.config.algorithms import AUTO
from outpace.config.files import PathLike
from outpace.config.schema import Settings, parse

Pairs = Mapping[str, Any] | Iterable[str]  # A mapping, or KEY=VALUE strings.


def merge_settings(
    config: PathLike | None,
    pairs: Pairs | None,
    env_arg: Pairs | None,
    options: dict[str, Any],
    *,
    keep_file_limits: bool = False,
) -> dict[str, Any]:
    """Return the settings that the user gave in `--config`, `--set`, `--env-arg` and options."""
    options = {key: value for key, value in options.items() if value is not None}
    settings = merge.overlay(parse(files.pairs(pairs, "--set")), parse(options))
    settings = merge.overlay(settings, {"env_args": files.pairs(env_arg, "--env-arg")})
    if config is not None:
        path = Path(config).expanduser()
        settings = merge.overlay_on_file(path, settings, _find_behavior, keep_file_limits)
    if settings.get("algo") == AUTO:  # It is no choice, so a saved run's algorithm stands.
        del settings["algo"]
    return simulators.with_absolute_args(settings)


def _find_behavior(settings: Settings) -> Any:
    """Ask the player for its behaviours, since one trainer file may cover many Unity builds."""
    with closing(factory.open_host(settings, "central")) as host:
        return host.resolved_env_args["behavior"]
