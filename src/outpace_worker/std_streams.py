"""Keep a run going when stdout or stderr is closed, or nobody reads it any more."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any, Callable, TextIO

# A broken pipe, a closed terminal, a closed descriptor, and a broken pipe on Windows.
_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.EINVAL)


class _GuardedStream:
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
            # Redirect the descriptor: compiled code writes to it too, and so does Python at exit.
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


def guarded(stream: TextIO) -> Any:
    """Wrap a stream so that it discards output once its reader has gone."""
    return _GuardedStream(stream)


def open_closed_streams() -> None:
    """Open any closed standard stream on the null device.

    Otherwise the next file to be opened would get its descriptor, and envs would print into that
    file.
    """
    while True:
        descriptor = os.open(os.devnull, os.O_RDWR)  # This takes the lowest free descriptor.
        if descriptor > 2:
            os.close(descriptor)
            break
        os.set_inheritable(descriptor, True)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def guard_streams() -> None:
    """Guard stdout and stderr permanently. Call this only in a process that Outpace owns."""
    open_closed_streams()
    sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
