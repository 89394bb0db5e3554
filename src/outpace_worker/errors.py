"""The errors that Outpace raises on purpose. Each names a cause and a fix."""

from __future__ import annotations

import difflib
import os
import traceback
from dataclasses import dataclass
from typing import Iterable

_AROUND = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
OWN_FILES = (
    *(os.path.join(_AROUND, name, "") for name in ("outpace", "outpace_worker")),
    "<frozen ",
)


class OutpaceError(Exception):
    """The run failed. The command line exits with status 1."""

    kind = ""  # Of the Fault, if it happened in a worker.


class UsageError(OutpaceError, ValueError):
    """Bad usage or input. The command line exits with status 2."""


class EnvError(OutpaceError):
    """An env raised (see `__cause__`), or returned something that cannot be trained on."""

    def __init__(self, problem: str, instance: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.instance = instance
        self.when = ""  # Filled in by whoever counts the steps.

    def __str__(self) -> str:
        who = "The env" if self.instance is None else f"Env copy {self.instance}"
        return f"{who}{self.when}: {self.problem}"


class WorkerTraceback(Exception):
    """Stands for an exception in another process. Its text is that one's traceback."""


@dataclass(frozen=True)
class Fault:
    """What went wrong in a worker, as plain data that any interpreter can read."""

    # A new copy may cure the first three. The others would only happen again.
    RAISED, HUNG, DIED, INVALID, USAGE = "raised", "hung", "died", "invalid", "usage"

    kind: str
    problem: str
    instance: int | None = None
    stack: str = ""
    when: str = ""  # Or which copies it may have been, when `copy` is not known.

    @classmethod
    def of(cls, error: Exception) -> Fault:
        if not isinstance(error, OutpaceError):
            return cls(cls.RAISED, f"{type(error).__name__}: {error}", None, users_traceback(error))
        cause = error.__cause__
        kind = cls.USAGE if isinstance(error, UsageError) else cls.RAISED if cause else cls.INVALID
        problem, instance = getattr(error, "problem", str(error)), getattr(error, "instance", None)
        stack = users_traceback(cause) if cause else ""
        return cls(kind, problem, instance, stack, getattr(error, "when", ""))

    def error(self, advice: str = "") -> OutpaceError:
        problem = f"{self.problem.rstrip('.')}. {advice}" if advice else self.problem
        if self.kind == self.USAGE:
            return UsageError(problem)
        error = EnvError(problem, self.instance)
        error.when, error.kind = self.when, self.kind
        error.__cause__ = WorkerTraceback(self.stack) if self.stack else None
        return error


def users_traceback(error: BaseException) -> str:
    """Without Outpace's own frames, unless there are no others."""
    if isinstance(error, WorkerTraceback):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(OWN_FILES)]
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    return "".join(report.format())


def blame(error: Exception, doing: str, instance: int | None) -> EnvError:
    """Turn whatever an env caused into an error that names the copy."""
    if isinstance(error, EnvError):
        if error.instance is None:
            error.instance = instance
        return error
    blamed = EnvError(f"{doing} raised {type(error).__name__}: {error}", instance)
    blamed.__cause__ = error
    return blamed


def unreadable(error: Exception, doing: str, instance: int | None) -> OutpaceError:
    """As `blame`, for an error that Outpace met while it read what the env returned."""
    if isinstance(error, OutpaceError):
        return blame(error, doing, instance) if isinstance(error, EnvError) else error
    return EnvError(
        f"Outpace cannot read what {doing} returned ({type(error).__name__}: {error}). "
        "Return NumPy arrays or plain numbers, as the spaces declare them.",
        instance,
    )


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def suggest_file(path: str) -> str:
    """Likewise, from the files beside one that is not there."""
    folder, name = os.path.split(path)
    return suggest(name, os.listdir(folder) if os.path.isdir(folder) else [])


def printable(text: str) -> str:
    """Text from an env, with no way to steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
