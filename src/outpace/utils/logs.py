"""Print Outpace's log messages to standard error."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from outpace_worker.std_streams import guarded, open_closed_streams

log = logging.getLogger("outpace")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def showing(quiet: bool = False) -> Iterator[None]:
    """Print Outpace's log messages within this block. If `quiet`, print only the warnings."""
    previous = log.level, log.propagate, log.handlers
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.propagate = False
    others = [handler for handler in log.handlers if not isinstance(handler, _StderrHandler)]
    log.handlers = [*others, _StderrHandler()]
    open_closed_streams()
    try:
        with (
            contextlib.redirect_stdout(guarded(sys.stdout)),
            contextlib.redirect_stderr(guarded(sys.stderr)),
        ):
            yield
    finally:
        level, log.propagate, log.handlers = previous
        log.setLevel(level)


def print_line(text: str) -> None:
    """Print a line to standard error."""
    with contextlib.suppress(OSError, ValueError):  # A full disk must not end the training.
        print(text, file=sys.stderr, flush=True)
