"""Standard streams that are closed, or whose reader has gone, must not end a run."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any, Callable, TextIO

# A broken pipe, a closed terminal, a closed descriptor, and a broken pipe on Windows.
_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.EINVAL)


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *args: str) -> None:
        try:
            method(*args)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            # Compiled code writes to the descriptor too, and so does Python as it exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def guarded(stream: TextIO) -> Any:
    """The same stream, except that it drops what nobody can read any more."""
    return _Guarded(stream)


def open_closed_streams() -> None:
    """Otherwise the next file to be opened takes a stream's number, and an env prints into it."""
    while True:
        descriptor = os.open(os.devnull, os.O_RDWR)  # It gets the lowest free number.
        if descriptor > 2:
            os.close(descriptor)
            break
        os.set_inheritable(descriptor, True)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def guard_streams() -> None:
    """For the rest of a process that is Outpace's own."""
    open_closed_streams()
    sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
