"""The decorators that compile and cache Outpace's Numba functions."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger("outpace")

_PROGRESS_SECONDS = 4.0
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # The flags that let sums vectorise. "nnan" is left out because kernels check for NaN.
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "no_cfunc_wrapper": True,
}


def kernel(function: Function) -> Function:
    """Compile a function on first use, and cache the result on disk."""
    user_cache_dir = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_cache_folder(user_cache_dir))
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # No cache folder is writable, so compile in every run.
        return cast(Function, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = user_cache_dir


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. It is cached as part of those kernels."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@cache
def _cache_folder(user_cache_dir: str) -> Path:
    """Name the cache after all kernel sources, since Numba misses changes in other files."""
    package = Path(__file__).parents[1]
    sources = (path.read_bytes() for path in sorted(package.rglob("*.py")))
    digest = hashlib.sha256(b"".join(s for s in sources if b"@kernel" in s or b"@helper" in s))
    return Path(user_cache_dir or package / "__pycache__") / f"kernels-{digest.hexdigest()[:12]}"


class _Compilations(event.Listener):  # type: ignore[misc]
    """Counts what this process compiles, and explains the wait."""

    count = 0
    _shown_at: float | None = None

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].__module__ or ""  # Generated code may have none.
        if not module.startswith("outpace."):
            return
        if self._shown_at is None:
            log.info("Compiling for this machine, which can take a minute. The result is cached.")
        elif time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            log.info("Still compiling. %d functions are done.", self.count)
        else:
            return
        self._shown_at = time.monotonic()

    def on_end(self, compilation: Any) -> None:
        self.count += 1


compilations = _Compilations()
event.register("numba:compile", compilations)
