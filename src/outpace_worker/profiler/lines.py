"""Whose code a file is, and what one of its lines calls."""

from __future__ import annotations

import linecache
import os
import re

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
# By its shape, since a profiled script may run under any interpreter, or else as this one has it.
_STANDARD = re.compile(r"^<frozen |/lib(64)?/python\d[\d.t]*/|\\Lib\\")
_OWN_STANDARD = os.path.join(os.path.dirname(linecache.__file__), "")


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_standard(file: str) -> bool:
    is_pythons = bool(_STANDARD.search(file)) or file.startswith(_OWN_STANDARD)
    return is_pythons and not is_installed(file)


def text_of(file: str, line: int) -> str:
    return linecache.getline(file, line).split("#")[0].strip()


def calls_at(file: str, line: int) -> list[str]:
    """Dotted names, as they are spelt."""
    return re.findall(r"([\w.]+)\(", text_of(file, line))
