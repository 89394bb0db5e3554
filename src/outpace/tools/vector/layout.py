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

from outpace_worker.ipc.shared_memory import Allocate

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGE_BYTES = 1 << 17
_MAX_BUFFERS = 3


class VectorLayout:
    """The shared arrays. `observations` is None for a space with no fixed size, such as Text."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        count: int,
        allocate: Allocate,
    ) -> None:
        def array(shape: tuple[int, ...], dtype: Any) -> Any:
            return allocate(shape, dtype)

        has_fixed_size = _has_fixed_size(observation_space)
        self.observations: Any = (
            create_empty_array(observation_space, count, array) if has_fixed_size else None
        )
        self.rewards = allocate((count,), np.float64)
        self.terminated = allocate((count,), np.bool_)
        self.truncated = allocate((count,), np.bool_)
        self.action_shape = (
            (count, *(action_space.shape or ())) if isinstance(action_space, _ARRAYS) else None
        )
        self._action_bytes = allocate((8 * math.prod(self.action_shape or ()),), np.uint8)
        self._action_views: dict[int, NDArray[Any]] = {}

    def actions(self, code: int) -> NDArray[Any]:
        """Return the actions as the dtype with this character code, which the caller chose."""
        if code not in self._action_views:
            view = np.ndarray(self.action_shape or (), chr(code), self._action_bytes)
            self._action_views[code] = view
        return self._action_views[code]


class ArrayCopier:
    """Makes copies of one array.

    A large copy reuses the memory of an earlier one that is no longer referenced, because getting
    new pages from the system takes longer than the copy itself.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._buffers: list[tuple[bytearray, weakref.ref[Any]]] = []

    def __call__(self) -> NDArray[Any]:
        array, buffers = self._array, self._buffers
        if array.nbytes < _LARGE_BYTES:
            return array.copy()
        free = next((i for i, (_, ref) in enumerate(buffers) if ref() is None), None)
        memory = bytearray(array.nbytes) if free is None else buffers.pop(free)[0]
        copy = np.ndarray(array.shape, array.dtype, memory)  # Every view of it keeps it alive.
        copy[...] = array
        buffers[:] = [*buffers, (memory, weakref.ref(copy))][-_MAX_BUFFERS:]
        return copy


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(tree, np.ndarray):
        yield path, tree
        return
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(branch, (*path, key))


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_tree(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, branch) for branch in tree)
    return function(tree)


def _has_fixed_size(space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_has_fixed_size, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_has_fixed_size, space.spaces))
    return isinstance(space, _ARRAYS)
