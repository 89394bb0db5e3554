"""Print a command's result or error, and exit with the matching status."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn, Protocol, TextIO, TypeVar

from outpace.utils.logs import print_line
from outpace_worker.errors import OutpaceError, UsageError, user_traceback
from outpace_worker.std_streams import guarded

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


class Printable(Protocol):
    def to_json(self) -> str: ...


class Stoppable(Protocol):
    @property
    def stopped_by(self) -> str | None: ...


Result = TypeVar("Result", bound=Printable)


def run_and_exit(
    work: Callable[[], Result],
    as_json: bool,
    status_of: Callable[[Result], int] = lambda _: DONE,
    output: TextIO | None = None,
) -> NoReturn:
    """Run `work`, print its result or its error, and exit."""
    output = _reserve_stdout() if as_json else output or sys.stdout
    # Printing a path or an info key must not fail in an ASCII locale.
    if hasattr(output, "reconfigure"):
        output.reconfigure(errors="backslashreplace")
    try:
        result = work()
    except (KeyboardInterrupt, OutpaceError, SystemExit) as error:
        fail(error, output if as_json else None)
    print(result.to_json() if as_json else result, file=output, flush=True)
    sys.exit(status_of(result))


def fail(
    error: KeyboardInterrupt | OutpaceError | SystemExit, json_output: TextIO | None
) -> NoReturn:
    """Print an error to standard error, and as JSON to `json_output` if given. Then exit."""
    if isinstance(error, KeyboardInterrupt):
        problem, status = "Interrupted.", INTERRUPTED
    elif isinstance(error, SystemExit):
        problem, status = f"The env or the callback called sys.exit({error.code!r}).", FAILED
    else:
        if error.__cause__ is not None:
            print_line(user_traceback(error.__cause__))
        problem, status = str(error), BAD_USAGE if isinstance(error, UsageError) else FAILED
    print_line(problem if status == INTERRUPTED else f"Error: {problem}")
    if json_output:
        print(json.dumps({"error": problem}), file=json_output, flush=True)
    sys.exit(status)


def status_of_training(result: Stoppable) -> int:
    return INTERRUPTED if result.stopped_by == "signal" else DONE


def _reserve_stdout() -> TextIO:
    """Return a private handle to stdout. All other output, even from C code, goes to stderr."""
    sys.stdout.flush()
    stdout: TextIO = guarded(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    return stdout
