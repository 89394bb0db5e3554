"""The base class of simulator adapters, and helpers for their spaces and arguments."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from typing import Any, NamedTuple

import numpy as np

from outpace_worker.errors import UsageError

# A simulator runs as a separate program, or as a library that each process can load only once.
PROGRAM, LIBRARY = "program", "library"
_INT32_MAX = 2**31 - 1


class Adapter:
    """An env that also tells Outpace how its simulator must be run."""

    runs_as = PROGRAM
    accepts_reset_seed = True  # If False, the simulator is seeded once, from NumPy's generator.
    tick_limit: int | None = None

    @property
    def resolved_env_args(self) -> dict[str, Any]:
        """The arguments that the first instance had to find out. Later instances are given them."""
        return {}

    def prepare_for_training(self, instances: int) -> None:
        """Called before training begins, with the number of instances in the whole run."""

    def prepare_for_evaluation(self) -> None:
        """Called on an evaluation instance, whose few episodes must represent the whole task."""


# A simulator's interpreter may not have Gymnasium. `envs.spaces` recognises these class names.
class Box(NamedTuple):
    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = np.float32
    is_entities: bool = False
    is_goal: bool = False


class MultiDiscrete(NamedTuple):
    nvec: tuple[int, ...]


class Dict(NamedTuple):
    spaces: dict[str, Any]


def float_box(*shape: int) -> Box:
    return Box(-np.inf, np.inf, shape)


def byte_box(*shape: int) -> Box:
    return Box(0, 255, shape, np.uint8)


def import_client(module: str, fix: str) -> Any:
    """Import a simulator's client. Under the wrong interpreter that can raise any exception."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        raise UsageError(
            f"{sys.executable} (Python {platform.python_version()}) cannot import {module}: "
            f"{problem}. {fix}, and give that interpreter as --python PATH."
        ) from None


def random_seed() -> int:
    """Return an int32 seed from NumPy's global generator, which was seeded for this instance."""
    return int(np.random.randint(2**30))


def number_arg(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < np.inf:
        raise UsageError(f"The env's {name} must be a number above 0, not {value!r}.")
    return value


def int_arg(name: str, value: Any, low: int = 1, high: int = _INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        span = f"from {low} to {high}" if high < _INT32_MAX else f"from {low}"
        raise UsageError(f"The env's {name} must be a whole number {span}, not {value!r}.")
    return value


def text_arg(name: str, value: Any) -> str:
    """Accept an integer too, because the command line parses a name such as `7` as one."""
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)):
        raise UsageError(f"The env's {name} must be text, not {value!r}.")
    return str(value)


def folder_arg(name: str, value: Any) -> str | None:
    """Return an absolute path, because a simulator has its own working directory."""
    return os.path.abspath(text_arg(name, value)) if value else None


def list_arg(name: str, value: Any) -> list[str]:
    return (
        list(map(str, value)) if isinstance(value, (list, tuple)) else text_arg(name, value).split()
    )
