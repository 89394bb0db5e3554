"""How a command's result or failure reaches the shell."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn, Protocol, TextIO, TypeVar

from outpace.utils.logs import say
from outpace_worker.errors import OutpaceError, UsageError, users_traceback
from outpace_worker.std_streams import guarded

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


class Printable(Protocol):
    def to_json(self) -> str: ...


class Stoppable(Protocol):
    @property
    def stopped_by(self) -> str | None: ...


Result = TypeVar("Result", bound=Printable)


def conclude(
    work: Callable[[], Result],
    as_json: bool,
    status_of: Callable[[Result], int] = lambda _: DONE,
    output: TextIO | None = None,
) -> NoReturn:
    """Do the work, print what came of it, and exit with the status that says so."""
    output = _reserve_stdout() if as_json else output or sys.stdout
    # A path or an info key must not fail in an ASCII locale.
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
    if isinstance(error, KeyboardInterrupt):
        problem, status = "Interrupted.", INTERRUPTED
    elif isinstance(error, SystemExit):
        problem, status = f"The env or the callback called sys.exit({error.code!r}).", FAILED
    else:
        if error.__cause__ is not None:
            say(users_traceback(error.__cause__))
        problem, status = str(error), BAD_USAGE if isinstance(error, UsageError) else FAILED
    say(problem if status == INTERRUPTED else f"Error: {problem}")
    if json_output:
        print(json.dumps({"error": problem}), file=json_output, flush=True)
    sys.exit(status)


def status_of_training(result: Stoppable) -> int:
    return INTERRUPTED if result.stopped_by == "signal" else DONE


def _reserve_stdout() -> TextIO:
    """Keep standard output for ourselves. All else, from C code and children too, goes to error."""
    sys.stdout.flush()
    ours: TextIO = guarded(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    return ours
