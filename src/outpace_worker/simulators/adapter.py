"""What an adapter can tell the rest of Outpace, beyond what any env does."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from typing import Any, NamedTuple

import numpy as np

from outpace_worker.errors import UsageError

# Where a simulator runs: in a program of its own, or as a library that a process can hold once.
PROGRAM, LIBRARY = "program", "library"


class Adapter:
    runs_as = PROGRAM
    takes_seeds = True  # At a reset. Or else it is seeded once, from NumPy's generator.
    tick_limit: int | None = None

    @property
    def resolved_env_args(self) -> dict[str, Any]:
        """Arguments that it had to find out, and which later copies are given."""
        return {}

    def take_share(self, instances: int) -> None:
        """Training is about to begin, with so many copies in all."""

    def sample_widely(self) -> None:
        """This copy is for evaluation, whose few episodes must stand for all."""


# A simulator's interpreter may have no Gymnasium. Spaces are known by these names.
class Box(NamedTuple):
    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = np.float32


class MultiDiscrete(NamedTuple):
    nvec: tuple[int, ...]


class Dict(NamedTuple):
    spaces: dict[str, Any]


def numbers(*shape: int) -> Box:
    return Box(-np.inf, np.inf, shape)


def picture(*shape: int) -> Box:
    return Box(0, 255, shape, np.uint8)


def client(module: str, fix: str) -> Any:
    """A client that does not suit its interpreter can fail in any way as it is imported."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        raise UsageError(
            f"{sys.executable} (Python {platform.python_version()}) cannot import {module}: "
            f"{problem}. {fix}, and give that interpreter as --python PATH."
        ) from None


def drawn_seed() -> int:
    """From NumPy's generator, which was seeded for this copy. It fits a simulator's int32."""
    return int(np.random.randint(2**30))


def number(name: str, value: Any, least: float = 0.0) -> float:
    """An env argument that must be above `least`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not least < value < np.inf:
        raise UsageError(f"The env's {name} must be a number above {least:g}, not {value!r}.")
    return value


def whole(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        span = f"from {least}" + f" to {most}" * (most < 2**31 - 1)
        raise UsageError(f"The env's {name} must be a whole number {span}, not {value!r}.")
    return value


def text(name: str, value: Any) -> str:
    """A name that looks like a number arrives as one."""
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)):
        raise UsageError(f"The env's {name} must be text, not {value!r}.")
    return str(value)


def folder(name: str, value: Any) -> str | None:
    """Absolute, since a simulator has a working directory of its own."""
    return os.path.abspath(text(name, value)) if value else None


def words(name: str, value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, (list, tuple)) else text(name, value).split()
