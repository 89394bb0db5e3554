"""How every Numba kernel is compiled and cached."""

from __future__ import annotations

import hashlib
import logging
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

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # All that lets sums vectorise, but not the promise that nothing is NaN: we look for those.
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "no_cfunc_wrapper": True,
}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the result on disk."""
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_cache_folder(users_folder))
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Nowhere to write: compile in every run rather than not run.
        return cast(Function, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = users_folder


def helper(function: Function) -> Function:
    """A function that only kernels call. It is cached as part of them, and compiles sooner."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@cache
def _cache_folder(users_folder: str) -> Path:
    """A folder for this exact source: Numba alone misses a change to a helper in another file."""
    package = Path(__file__).parents[1]
    sources = (path.read_bytes() for path in sorted(package.rglob("*.py")))
    digest = hashlib.sha256(b"".join(s for s in sources if b"@kernel" in s or b"@helper" in s))
    return Path(users_folder or package / "__pycache__") / f"kernels-{digest.hexdigest()[:12]}"


class _CompileNotice(event.Listener):  # type: ignore[misc]
    given = False

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].__module__ or ""  # Generated code may have none.
        if not self.given and module.startswith("outpace."):
            self.given = True
            log.info("Compiling for this machine. It takes several seconds, and is kept.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
