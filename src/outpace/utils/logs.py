"""Messages and warnings, on standard error."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from outpace_worker.std_streams import guarded, open_closed_streams

log = logging.getLogger("outpace")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def showing(quiet: bool = False) -> Iterator[None]:
    """Print what Outpace has to say; if `quiet`, only its warnings."""
    before = log.level, log.propagate, log.handlers
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.propagate = False
    log.handlers = [h for h in log.handlers if not isinstance(h, _Messages)] + [_Messages()]
    open_closed_streams()
    try:
        with (
            contextlib.redirect_stdout(guarded(sys.stdout)),
            contextlib.redirect_stderr(guarded(sys.stderr)),
        ):
            yield
    finally:
        level, log.propagate, log.handlers = before
        log.setLevel(level)


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A full disk must not end the training.
        print(text, file=sys.stderr, flush=True)
