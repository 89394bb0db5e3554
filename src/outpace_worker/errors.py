"""The errors that Outpace raises on purpose. Each names a cause and a fix."""

from __future__ import annotations

import difflib
import os
import traceback
from dataclasses import dataclass
from typing import Iterable, NoReturn

_SOURCE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
OWN_FILES = (
    *(os.path.join(_SOURCE_ROOT, name, "") for name in ("outpace", "outpace_worker")),
    "<frozen ",
)


class OutpaceError(Exception):
    """The run failed. The command line exits with status 1."""

    kind = ""  # The `Fault.kind`, if the error happened in a worker.


class UsageError(OutpaceError, ValueError):
    """Bad usage or input. The command line exits with status 2."""


class EnvError(OutpaceError):
    """An env raised (see `__cause__`), or returned something that cannot be trained on."""

    def __init__(self, problem: str, instance: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.instance = instance
        self.when = ""  # Such as ", at its step 7". The code that counts the steps sets it.

    def __str__(self) -> str:
        who = "The env" if self.instance is None else f"Env {self.instance}"
        return f"{who}{self.when}: {self.problem}"


class WorkerTraceback(Exception):
    """Represents an exception in another process. Its message is that exception's traceback."""


@dataclass(frozen=True)
class Fault:
    """An error in a worker, as plain data that any interpreter can unpickle."""

    # Restarting the env may fix the first three kinds. The other two would happen again.
    RAISED, HUNG, DIED, INVALID, USAGE = "raised", "hung", "died", "invalid", "usage"

    kind: str
    problem: str
    instance: int | None = None
    stack: str = ""
    when: str = ""  # As `EnvError.when`. If `instance` is unknown, it lists the possible ones.

    @classmethod
    def of(cls, error: Exception) -> Fault:
        if not isinstance(error, OutpaceError):
            return cls(cls.RAISED, f"{type(error).__name__}: {error}", None, user_traceback(error))
        cause = error.__cause__
        kind = cls.RAISED if cause else cls.INVALID
        if isinstance(error, UsageError):
            kind = cls.USAGE
        problem, instance = getattr(error, "problem", str(error)), getattr(error, "instance", None)
        stack = user_traceback(cause) if cause else ""
        return cls(kind, problem, instance, stack, getattr(error, "when", ""))

    def error(self, advice: str = "") -> OutpaceError:
        problem = f"{self.problem.rstrip('.')}. {advice}" if advice else self.problem
        if self.kind == self.USAGE:
            return UsageError(problem)
        error = EnvError(problem, self.instance)
        error.when, error.kind = self.when, self.kind
        error.__cause__ = WorkerTraceback(self.stack) if self.stack else None
        return error


def user_traceback(error: BaseException) -> str:
    """Format a traceback without Outpace's own frames, unless it has no others."""
    if isinstance(error, WorkerTraceback):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(OWN_FILES)]
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    return "".join(report.format())


def raise_env_error(error: Exception, call: str, instance: int | None) -> NoReturn:
    """Re-raise an exception from the env's own code as an EnvError that names the instance."""
    if not isinstance(error, EnvError):
        raise EnvError(f"{call} raised {type(error).__name__}: {error}", instance) from error
    if error.instance is None:
        error.instance = instance
    raise error


def raise_read_error(error: Exception, call: str, instance: int | None) -> NoReturn:
    """Re-raise an exception that Outpace hit while it read what the env returned."""
    if isinstance(error, EnvError):
        raise_env_error(error, call, instance)
    if isinstance(error, OutpaceError):
        raise error
    raise EnvError(
        f"Outpace cannot read what {call} returned ({type(error).__name__}: {error}). "
        "Return NumPy arrays or plain numbers, as the spaces declare them.",
        instance,
    ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest known name, or "" if none is near."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def suggest_file(path: str) -> str:
    """Suggest the nearest file name in the folder of a missing file."""
    folder, name = os.path.split(path)
    return suggest(name, os.listdir(folder) if os.path.isdir(folder) else [])


def printable(text: str) -> str:
    """Escape control characters, so that text from an env cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
