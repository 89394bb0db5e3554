"""Adapters for the simulators that ENV names by a prefix. Each imports its client late."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any, Callable

_ADAPTERS = {"unity": "Unity", "animalai": "AnimalAI", "habitat": "from_config", "carla": "Carla"}


def split(env: Any) -> tuple[str, str]:
    """The prefix and what follows it. Both are empty for any other env."""
    prefix, colon, place = env.partition(":") if isinstance(env, str) else ("", "", "")
    return (prefix, place.strip()) if colon and prefix in _ADAPTERS else ("", "")


def factory(prefix: str, place: str) -> Callable[..., Any]:
    module = importlib.import_module(f".{prefix}", __name__)
    return partial(getattr(module, _ADAPTERS[prefix]), place)
