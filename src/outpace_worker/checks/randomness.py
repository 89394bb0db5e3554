"""Give an env the same random numbers in every play, whichever Python generator it draws from."""

from __future__ import annotations

import gc
import random
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Iterator

import numpy as np

from outpace_worker.envs.seeds import instance_seed, save_globals, seed_globals


class Randomness:
    """Seeds every generator before each step. To draw from the same one is not to share state."""

    def __init__(self, seed: int) -> None:
        self._base = instance_seed(seed, 0)
        self._entropy = count()
        self._used: list[Any] = []
        kinds = np.random.Generator, np.random.RandomState, random.Random
        of_modules = [getattr(module.random, "__self__", None) for module in (random, np.random)]
        self._found = [
            (found, _state(found))
            for found in gc.get_objects()
            if type(found) in kinds and found not in of_modules
        ]

    def seed(self, number: int) -> None:
        seed = self._base + 1024 * number
        seed_globals(seed)
        self._entropy = count(seed + 1 + len(self._used))
        for own, generator in enumerate(self._used, seed + 1):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)

    def entropy(self, _bits: int = 0) -> int:
        """For a generator that is made with no seed."""
        return next(self._entropy)

    def add_used_generators(self) -> bool:
        """Those of a module or a class, which outlive a copy. Says whether the env drew on any."""
        self._used = [found for found, state in self._found if repr(_state(found)) != repr(state)]
        return bool(self._used)

    def restore(self) -> None:
        self.add_used_generators()
        for found, state in self._found:
            if found in self._used:
                _set_state(found, state)


@contextmanager
def repeatable_randomness(seed: int) -> Iterator[Randomness]:
    randomness, python_seed = Randomness(seed), random.Random.seed

    def seed_python(generator: random.Random, a: Any = None, version: int = 2) -> None:
        python_seed(generator, randomness.entropy() if a is None else a, version)

    with ExitStack() as stack:
        stack.callback(save_globals())
        stack.callback(randomness.restore)
        for owner, name, repeatable in (
            (np.random.bit_generator, "randbits", randomness.entropy),
            (random.Random, "seed", seed_python),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, repeatable)
        yield randomness


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    is_numpy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_numpy else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)
