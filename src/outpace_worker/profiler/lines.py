"""Tell library files from the user's files, and find the calls on a line of source."""

from __future__ import annotations

import linecache
import os
import re
from typing import Sequence

from .libraries import PACING_WORDS

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
# A profiled script may run under another interpreter, so its standard library is found by pattern.
_STANDARD = re.compile(r"^<frozen |/lib(64)?/python\d[\d.t]*/|\\Lib\\")
_OWN_STANDARD = os.path.join(os.path.dirname(linecache.__file__), "")


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_standard(file: str) -> bool:
    is_in_stdlib = bool(_STANDARD.search(file)) or file.startswith(_OWN_STANDARD)
    return is_in_stdlib and not is_installed(file)


def text_of(file: str, line: int) -> str:
    return linecache.getline(file, line).split("#")[0].strip()


def calls_at(file: str, line: int) -> list[str]:
    """Return the dotted names that a line calls, as they are written there."""
    return re.findall(r"([\w.]+)\(", text_of(file, line))


def mentions_frame_rate(file: str, line: int, function: str = "") -> bool:
    return bool(re.fullmatch(PACING_WORDS, f"{function} {text_of(file, line)}"))


def line_to_change(frames: Sequence[tuple[str, str, str]]) -> int:
    """Which of an env's frames to charge its time to. Each is a module, a file and a function.

    The outermost frame comes first. It is the last one in the innermost env's own code or in the
    user's, and not in a library that they call.
    """
    calls = [i for i, (_, _, function) in enumerate(frames) if function in ("step", "reset")]
    first = calls[-1] if calls else 0
    package = frames[first][0].partition(".")[0]
    return max(
        i
        for i, (module, file, _) in enumerate(frames[first:], first)
        if module.partition(".")[0] == package or not (is_installed(file) or is_standard(file))
    )
