"""The command line that calls one of Outpace's functions in a new Python process."""

from __future__ import annotations

import sys
from collections.abc import Iterable


def python_command(
    function: str, *arguments: object, flags: Iterable[str] = (), path: Iterable[str] | None = None
) -> list[str]:
    """Call `module:name` with the arguments as text, under this process's import path."""
    module, name = function.split(":")
    end = 1 + len(arguments)
    code = (
        f"import sys; sys.path[:] = sys.argv[{end}:]; "
        f"from {module} import {name}; {name}(*sys.argv[1:{end}])"
    )
    words = *arguments, *(sys.path if path is None else path)
    return [sys.executable, *flags, "-c", code, *map(str, words)]
