"""Give an env the same random numbers in every rollout, whichever Python generator it uses."""

from __future__ import annotations

import gc
import random
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Iterator

import numpy as np

from outpace_worker.envs.seeds import instance_seed, save_globals, seed_globals


class RepeatableRandomness:
    """Seeds every generator before each step, so that a shared generator is not shared state."""

    def __init__(self, seed: int) -> None:
        self._base = instance_seed(seed, 0)
        self._entropy = count()
        self._used: list[Any] = []
        classes = np.random.Generator, np.random.RandomState, random.Random
        global_generators = [
            getattr(module.random, "__self__", None) for module in (random, np.random)
        ]
        self._existing = [
            (generator, _state(generator))
            for generator in gc.get_objects()
            if type(generator) in classes and generator not in global_generators
        ]

    def seed(self, number: int) -> None:
        seed = self._base + 1024 * number
        seed_globals(seed)
        self._entropy = count(seed + 1 + len(self._used))
        for own_seed, generator in enumerate(self._used, seed + 1):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                generator.seed(own_seed)

    def entropy(self, _bits: int = 0) -> int:
        """Return the seed for a generator that is made without one."""
        return next(self._entropy)

    def find_used_generators(self) -> bool:
        """Find the module and class generators that the env used. Return whether there are any."""
        self._used = [
            generator
            for generator, state in self._existing
            if repr(_state(generator)) != repr(state)
        ]
        return bool(self._used)

    def restore(self) -> None:
        self.find_used_generators()
        for generator, state in self._existing:
            if generator in self._used:
                _set_state(generator, state)


@contextmanager
def repeatable_randomness(seed: int) -> Iterator[RepeatableRandomness]:
    randomness, python_seed = RepeatableRandomness(seed), random.Random.seed

    def seed_python(generator: random.Random, a: Any = None, version: int = 2) -> None:
        python_seed(generator, randomness.entropy() if a is None else a, version)

    with ExitStack() as stack:
        stack.callback(save_globals())
        stack.callback(randomness.restore)
        for owner, name, replacement in (
            (np.random.bit_generator, "randbits", randomness.entropy),
            (random.Random, "seed", seed_python),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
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
