"""Lay arrays out in a file that two processes both map."""

from __future__ import annotations

import mmap
import os
import zlib
from typing import Any, Callable, NamedTuple, Tuple, TypeVar, Union

import numpy as np

Handle = Union[int, str]  # An inherited descriptor, or a path where there are none.
Allocate = Callable[[Tuple[int, ...], Any], Any]  # As `np.zeros`.
Layout = TypeVar("Layout")

_ALIGNMENT = 64


def open_handle(handle: Handle) -> int:
    """Return a descriptor, which the caller must close."""
    if isinstance(handle, int):
        return os.dup(handle)
    on_windows = getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)  # As it was created.
    return os.open(handle, os.O_RDWR | on_windows)


class Posted(NamedTuple):
    """Data at the start of a shared file. The writer does not wait for its readers."""

    handle: Handle
    size: int
    checksum: int

    def read(self) -> bytes | None:
        """None if newer data has been written over it."""
        descriptor = open_handle(self.handle)
        try:
            with mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ) as memory:
                data = memory.read()
        finally:
            os.close(descriptor)
        return data if zlib.crc32(data) == self.checksum else None


def size_of(build: Callable[[Allocate], Any]) -> int:
    arena = _Arena(None)
    build(arena.allocate)
    return arena.used + _ALIGNMENT  # An empty file cannot be mapped.


def mapped(handle: Handle, build: Callable[[Allocate], Layout]) -> Layout:
    """Call `build` with an allocator over the file. Both sides must allocate the same arrays."""
    descriptor = open_handle(handle)
    try:
        return build(_Arena(mmap.mmap(descriptor, 0)).allocate)
    finally:
        os.close(descriptor)


class _Arena:
    def __init__(self, memory: mmap.mmap | None) -> None:
        self.used = 0
        self._memory = memory

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        start, self.used = self.used, self.used + -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.ndarray(shape, dtype, self._memory, start)
