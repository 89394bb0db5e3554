"""Adapters for the simulators that ENV names by a prefix. Each imports its client lazily."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any, Callable

_ADAPTERS = {"unity": "Unity", "animalai": "AnimalAI", "habitat": "from_config", "carla": "Carla"}


def split(env: Any) -> tuple[str, str]:
    """Return the simulator prefix and the rest of the name, or two empty strings for other envs."""
    prefix, colon, location = env.partition(":") if isinstance(env, str) else ("", "", "")
    return (prefix, location.strip()) if colon and prefix in _ADAPTERS else ("", "")


def factory(prefix: str, location: str) -> Callable[..., Any]:
    module = importlib.import_module(f".{prefix}", __name__)
    return partial(getattr(module, _ADAPTERS[prefix]), location)
