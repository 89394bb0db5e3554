"""How a simulator's prefix, such as `unity:`, affects the settings before any env is made."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from outpace.config import arenas
from outpace.config.schema import Settings
from outpace_worker import names
from outpace_worker.errors import UsageError
from outpace_worker.simulators import split
from outpace_worker.simulators.carla_server import addresses
from outpace_worker.simulators.unity import EDITOR

# The adapters' env arguments that name a file or a piece of code.
_PATH_ARGS, _CODE_ARGS = ("arena", "log_folder"), ("reward", "sensors")


def prefix_of(env: Any) -> str:
    return split(env)[0]


def absolute(env: str) -> str | None:
    """Make the path in a simulator's name absolute. Return None if `env` names no simulator."""
    prefix, location = split(env)
    path = names.full_path(location)
    is_builtin_habitat_config = prefix == "habitat" and not os.path.exists(path)
    if max_instances(env) or is_builtin_habitat_config or not location:
        return env if prefix else None
    return f"{prefix}:{path}"


def with_absolute_args(settings: dict[str, Any]) -> dict[str, Any]:
    """Make the paths in env arguments absolute, so that a run resumes from any directory."""
    if "env_args" not in settings:
        return settings
    args, prefix = dict(settings["env_args"]), prefix_of(settings.get("env"))
    for key, value in args.items():
        is_path = isinstance(value, str | os.PathLike)
        # `config` is handled for every env, since a Habitat env is recognised only on import.
        is_config_file = key == "config" and is_path and os.path.isfile(value)
        if is_config_file or (prefix and key in _PATH_ARGS and is_path):
            args[key] = names.full_path(value)
        elif prefix and key in _CODE_ARGS and isinstance(value, str):
            args[key] = names.absolute(value)
    return settings | {"env_args": args}


def max_instances(env: Any) -> int | None:
    """Return the number of simulators if `env` names ones that are already running."""
    prefix, location = split(env)
    if prefix == "carla":
        servers = addresses(location)
        if len(set(servers)) < len(servers):
            raise UsageError(f"{env} names a server twice, and only one client may tick it.")
        return len(servers) or None
    return 1 if (prefix, location) == ("unity", EDITOR) else None


def instances_for(settings: Settings) -> dict[str, Any]:
    """Return the simulator's own limit on env instances, or its default number of them."""
    prefix, plan = prefix_of(settings.env), settings.plan
    if limit := max_instances(settings.env):
        if max(settings.envs or 0, settings.workers or 0) > limit:
            fix = "List more servers" if prefix == "carla" else "Build a player"
            raise UsageError(f"{settings.env} can serve {limit} at most. {fix}, or lower --envs.")
        return {"max_copies": min(limit, settings.max_copies or limit)}
    if prefix == "habitat" and plan in ("inline", "actors"):  # One simulator in each process.
        envs = settings.envs or settings.workers or 1
        return {"envs": envs} | ({} if plan == "inline" else {"workers": settings.workers or envs})
    if prefix == "carla":  # A server takes much of a GPU's memory, which nothing here measures.
        return {"envs": settings.envs or settings.workers or 1}
    return {}


def args_for_an_instance(env: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Read the arena file into the arguments, since Animal-AI's interpreter has no PyYAML."""
    if prefix_of(env) == "animalai" and isinstance(args.get("arena"), str | os.PathLike):
        return args | {"arena": arenas.read(Path(args["arena"]).expanduser())}
    return args
