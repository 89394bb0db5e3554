"""The memory that a vector env shares with its workers, in the spaces' own shapes and dtypes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

from outpace.tools.vector.doorbell import Bells
from outpace_worker.ipc.shared_memory import Allocate

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGE_BYTES = 1 << 17
_MOST_SPARES = 3


class Layout:
    """`observations` is None for a space of no fixed size, such as Text: those are pickled."""

    def __init__(
        self, observed: Any, acted: Any, count: int, workers: int, allocate: Allocate
    ) -> None:
        def array(shape: tuple[int, ...], dtype: Any) -> Any:
            return allocate(shape, dtype)

        is_fixed = _is_fixed(observed)
        self.observations: Any = create_empty_array(observed, count, array) if is_fixed else None
        self.requests, self.replies = Bells(workers, allocate), Bells(workers, allocate)
        self.rewards = allocate((count,), np.float64)
        self.terminated = allocate((count,), np.bool_)
        self.truncated = allocate((count,), np.bool_)
        self.action_shape = (count, *(acted.shape or ())) if isinstance(acted, _ARRAYS) else None
        self._action_bytes = allocate((8 * math.prod(self.action_shape or ()),), np.uint8)
        self._action_views: dict[int, NDArray[Any]] = {}

    def actions(self, code: int) -> NDArray[Any]:
        """In any dtype, named by its character, so that an env gets just what the caller gave."""
        if code not in self._action_views:
            view = np.ndarray(self.action_shape or (), chr(code), self._action_bytes)
            self._action_views[code] = view
        return self._action_views[code]


class Copier:
    """Copies one array. Large copies reuse memory that nothing refers to any longer, because the
    system would take longer to provide fresh pages than the copy takes."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._spares: list[tuple[bytearray, weakref.ref[Any]]] = []

    def __call__(self) -> NDArray[Any]:
        array, spares = self._array, self._spares
        if array.nbytes < _LARGE_BYTES:
            return array.copy()
        free = next((i for i, (_, user) in enumerate(spares) if user() is None), None)
        memory = bytearray(array.nbytes) if free is None else spares.pop(free)[0]
        copy = np.ndarray(array.shape, array.dtype, memory)  # Every view of it keeps it alive.
        copy[...] = array
        spares[:] = [*spares, (memory, weakref.ref(copy))][-_MOST_SPARES:]
        return copy


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(tree, np.ndarray):
        yield path, tree
        return
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(branch, (*path, key))


def mapped_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped_tree(change, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(mapped_tree(change, branch) for branch in tree)
    return change(tree)


def _is_fixed(space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_is_fixed, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_is_fixed, space.spaces))
    return isinstance(space, _ARRAYS)
