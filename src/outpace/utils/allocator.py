"""Stop glibc from returning freed tensors to the operating system between minibatches.

Their pages would be faulted in and zeroed again, which can take a quarter of a CNN's update.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.
_MEGABYTE = 1 << 20
_WHILE_TRAINING = {_TRIM_THRESHOLD: 1024 * _MEGABYTE, _TOP_PAD: 64 * _MEGABYTE}
# The values that glibc itself chooses once a process has freed a large array.
_DEFAULTS = {
    _TRIM_THRESHOLD: 64 * _MEGABYTE,
    _TOP_PAD: _MEGABYTE // 8,
    _MMAP_THRESHOLD: 32 * _MEGABYTE,
}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, value in (_DEFAULTS | _WHILE_TRAINING).items():
        libc.mallopt(setting, value)
    try:
        yield
    finally:
        for setting, value in _DEFAULTS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
