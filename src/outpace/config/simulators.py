"""What a simulator's prefix means for a run's settings, before any copy is made."""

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

_PATHS, _CODE = ("arena", "log_folder"), ("reward", "sensors")  # Among an adapter's arguments.


def prefix_of(env: Any) -> str:
    return split(env)[0]


def absolute(env: str) -> str | None:
    """The same simulator, from any directory. None if it is no simulator's name."""
    prefix, place = split(env)
    path = names.full_path(place)
    is_habitats_own = prefix == "habitat" and not os.path.exists(path)
    if most_instances(env) or is_habitats_own or not place:
        return env if prefix else None
    return f"{prefix}:{path}"


def with_absolute_args(given: dict[str, Any]) -> dict[str, Any]:
    if "env_args" not in given:
        return given
    args, is_adapted = dict(given["env_args"]), prefix_of(given.get("env"))
    for key, value in args.items():
        is_path = isinstance(value, str | os.PathLike)
        # Any env's, since one of Habitat's is known only once it has been imported.
        is_a_config = key == "config" and is_path and os.path.isfile(value)
        if is_a_config or (is_adapted and key in _PATHS and is_path):
            args[key] = names.full_path(value)
        elif is_adapted and key in _CODE and isinstance(value, str):
            args[key] = names.absolute(value)
    return given | {"env_args": args}


def most_instances(env: Any) -> int | None:
    """Where the name is of simulators that run already, their number."""
    prefix, place = split(env)
    if prefix == "carla":
        servers = addresses(place)
        if len(set(servers)) < len(servers):
            raise UsageError(f"{env} names a server twice, and only one client may tick it.")
        return len(servers) or None
    return 1 if (prefix, place) == ("unity", EDITOR) else None


def instances_for(settings: Settings) -> dict[str, Any]:
    """Limits on the number of copies, and defaults for it where the usual ones would do harm."""
    prefix, plan = prefix_of(settings.env), settings.plan
    if most := most_instances(settings.env):
        if max(settings.envs or 0, settings.workers or 0) > most:
            more = "List more servers" if prefix == "carla" else "Build a player"
            raise UsageError(f"{settings.env} can serve {most} at most. {more}, or lower --envs.")
        return {"max_copies": min(most, settings.max_copies or most)}
    if prefix == "habitat" and plan in ("inline", "actors"):  # One simulator in each process.
        envs = settings.envs or settings.workers or 1
        return {"envs": envs} | ({} if plan == "inline" else {"workers": settings.workers or envs})
    if prefix == "carla":  # A server takes much of a GPU's memory, which nothing here measures.
        return {"envs": settings.envs or settings.workers or 1}
    return {}


def args_for_an_instance(env: Any, args: dict[str, Any]) -> dict[str, Any]:
    """An arena is read here, since Animal-AI's interpreter has no YAML library."""
    if prefix_of(env) == "animalai" and isinstance(args.get("arena"), str | os.PathLike):
        return args | {"arena": arenas.read(Path(args["arena"]).expanduser())}
    return args
