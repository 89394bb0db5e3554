"""How a command's result or failure reaches the shell."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn, Protocol, TextIO, TypeVar

from outpace_worker.errors import OutpaceError, UsageError, users_traceback
from outpace_worker.streams import guarded

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


class Printable(Protocol):
    def to_json(self) -> str: ...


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
    except KeyboardInterrupt:
        problem, status = "Interrupted.", INTERRUPTED
    except OutpaceError as error:
        if error.__cause__ is not None:
            print(users_traceback(error.__cause__), file=sys.stderr)
        problem, status = str(error), BAD_USAGE if isinstance(error, UsageError) else FAILED
    except SystemExit as error:
        problem, status = f"The env or the callback called sys.exit({error.code!r}).", FAILED
    else:
        print(result.to_json() if as_json else result, file=output, flush=True)
        sys.exit(status_of(result))
    print(problem if status == INTERRUPTED else f"Error: {problem}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": problem}), file=output, flush=True)
    sys.exit(status)


def _reserve_stdout() -> TextIO:
    """Keep standard output for ourselves. All else, from C code and children too, goes to error."""
    sys.stdout.flush()
    ours: TextIO = guarded(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    return ours
