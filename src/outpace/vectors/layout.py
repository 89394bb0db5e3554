"""The memory that a vector env shares with its workers, in the spaces' own shapes and dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

from outpace_worker.memory import Allocate

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Layout:
    """`observations` is None for a space of no fixed size, such as Text: those are pickled."""

    def __init__(self, observed: Any, acted: Any, count: int, allocate: Allocate) -> None:
        def array(shape: tuple[int, ...], dtype: Any) -> Any:
            return allocate(shape, dtype)

        is_fixed = _is_fixed(observed)
        self.observations: Any = create_empty_array(observed, count, array) if is_fixed else None
        self.rewards = allocate((count,), np.float64)
        self.terminated = allocate((count,), np.bool_)
        self.truncated = allocate((count,), np.bool_)
        self.action_shape = (count, *(acted.shape or ())) if isinstance(acted, _ARRAYS) else None
        self._action_bytes = allocate((8 * math.prod(self.action_shape or ()),), np.uint8)
        self._action_views: dict[bytes, NDArray[Any]] = {}

    def actions(self, dtype: bytes) -> NDArray[Any]:
        """In any dtype, so that an env gets exactly what the caller gave."""
        if dtype not in self._action_views:
            view = np.ndarray(self.action_shape or (), dtype.decode(), self._action_bytes)
            self._action_views[dtype] = view
        return self._action_views[dtype]


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(tree, np.ndarray):
        yield path, tree
        return
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(branch, (*path, key))


def mapped_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, np.ndarray):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped_tree(change, branch) for key, branch in tree.items()}
    return tuple(mapped_tree(change, branch) for branch in tree)


def _is_fixed(space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_is_fixed, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_is_fixed, space.spaces))
    return isinstance(space, _ARRAYS)
