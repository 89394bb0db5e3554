"""How a command's result or failure reaches the shell."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn, Protocol, TextIO

from outpace_worker.errors import OutpaceError, UsageError, users_traceback


class Result(Protocol):
    def to_json(self) -> str: ...


def conclude(work: Callable[[], Result], as_json: bool, output: TextIO | None = None) -> NoReturn:
    """Do the work, print what came of it, and exit with the status that says so."""
    output = _reserve_stdout() if as_json else output or sys.stdout
    # A path or an info key must not fail in an ASCII locale.
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(errors="backslashreplace")
    try:
        result = work()
    except KeyboardInterrupt:
        problem, status = "Interrupted.", 130
    except OutpaceError as error:
        if error.__cause__ is not None:
            print(users_traceback(error.__cause__), file=sys.stderr)
        problem, status = str(error), 2 if isinstance(error, UsageError) else 1
    except SystemExit as error:
        problem, status = f"The env or the callback called sys.exit({error.code!r}).", 1
    else:
        print(result.to_json() if as_json else result, file=output, flush=True)
        if hasattr(result, "exit_status"):  # That of a profiled script.
            sys.exit(result.exit_status)
        # A check has failed, or the doctor could not step the env.
        is_broken = getattr(result, "has_failed", False) or getattr(result, "plan", {}) is None
        sys.exit(130 if getattr(result, "stopped_by", None) == "signal" else int(is_broken))
    print(f"Error: {problem}" if status != 130 else problem, file=sys.stderr)
    if as_json:
        print(json.dumps({"error": problem}), file=output, flush=True)
    sys.exit(status)


def _reserve_stdout() -> TextIO:
    """Keep standard output for ourselves. All else, from C code and children too, goes to error."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours
