"""The errors that Outpace raises on purpose. Each names a cause and a fix."""

from __future__ import annotations

import difflib
from typing import Iterable


class OutpaceError(Exception):
    """The run failed. The command line exits with status 1."""


class UsageError(OutpaceError, ValueError):
    """Bad usage or input. The command line exits with status 2."""


class EnvError(OutpaceError):
    """An env raised (see `__cause__`), or returned something that cannot be trained on."""

    def __init__(self, problem: str, copy: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.copy = copy
        self.when = ""  # Filled in by whoever counts the steps.

    def __str__(self) -> str:
        who = "The env" if self.copy is None else f"Env copy {self.copy}"
        return f"{who}{self.when}: {self.problem}"


def blame(error: Exception, doing: str, copy: int | None) -> EnvError:
    """Turn whatever an env caused into an error that names the copy."""
    if isinstance(error, EnvError):
        if error.copy is None:
            error.copy = copy
        return error
    blamed = EnvError(f"{doing} raised {type(error).__name__}: {error}", copy)
    blamed.__cause__ = error
    return blamed


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
