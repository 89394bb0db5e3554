"""Seed every random generator that an env may use, because many envs ignore `reset`'s seed."""

from __future__ import annotations

import contextlib
import random
import sys
from typing import Any, Callable

import numpy as np


def instance_seed(seed: int, instance: int) -> int:
    """Hash the run's seed with the index, so that runs with nearby seeds share no episodes."""
    # Thirty bits leave room for simulators that add to a seed and keep it in an int32.
    return int(np.random.SeedSequence([seed, instance]).generate_state(1)[0]) >> 2


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if _torch_generator():
        _torch_generator().manual_seed(seed)


def save_globals() -> Callable[[], None]:
    """Save the state of the global generators, and return a function that restores it."""
    python, numpy, generator = random.getstate(), np.random.get_state(), _torch_generator()
    torch = generator.get_state() if generator else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        if generator:
            generator.set_state(torch)
        # PyTorch was imported after the save, so there is no state to restore.
        elif _torch_generator():
            _torch_generator().seed()

    return restore


class IsolatedGenerators:
    """Holds a private state of the global generators, which only its own calls advance."""

    def __init__(self) -> None:
        self._restore = save_globals()

    def call(self, _function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._restore()
        result = _function(*args, **kwargs)
        self._restore = save_globals()
        return result


def seed_env_generators(env: Any, seed: int) -> None:
    """Seed the env's spaces and its `np_random`, and call its legacy `seed` method."""
    for offset, space in enumerate((env.observation_space, env.action_space), 2):
        if hasattr(space, "seed"):
            space.seed(seed + offset)
    base = getattr(env, "unwrapped", env)
    if any(c.__module__ == "gymnasium.core" for c in type(base).__mro__):
        with contextlib.suppress(AttributeError):
            if isinstance(base.np_random, np.random.Generator):
                base.np_random = np.random.default_rng(seed)
    method = getattr(env, "seed", None) or getattr(base, "seed", None)
    if callable(method):
        with contextlib.suppress(NotImplementedError, TypeError):  # Some `seed` methods are stubs.
            method(seed)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
