"""Turn Ctrl-C, SIGTERM, SIGHUP and a scheduler's SIGUSR1 into a request to stop safely."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_HANGUP = getattr(signal, "SIGHUP", None)
_SAME_REQUEST_SECONDS = 1.0  # Launchers pass on a signal that the whole job has already had.

_requested_at = -math.inf
_expects_repeats = False


def stop_signals() -> list[signal.Signals]:
    """Those that this system has. Under nohup, SIGHUP stays ignored."""
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    return [n for n in numbers if n != _HANGUP or signal.getsignal(n) != signal.SIG_IGN]


def expect_repeats() -> None:
    """For a process whose parent passes signals on, so that one to the whole job comes twice.

    The repeat must not break off the tidying up, before or after `stopping_on_signals`.
    """
    global _expects_repeats
    _expects_repeats = True

    def handle(*_: object) -> None:
        if not _is_a_repeat():
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)


def _is_a_repeat() -> bool:
    """Whether a signal that comes now is the same request as the one before."""
    global _requested_at
    is_a_repeat = time.monotonic() - _requested_at <= _SAME_REQUEST_SECONDS
    _requested_at = _requested_at if is_a_repeat else time.monotonic()
    return is_a_repeat


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """A later second signal raises KeyboardInterrupt at once, to get out of an env that hangs."""
    is_stopping = False
    before: dict[int, Any] = {}
    trainer = os.getpid()

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, _: object) -> None:
        nonlocal is_stopping
        is_a_repeat = _is_a_repeat()
        if os.getpid() != trainer:  # A simulator that the env forked must stay killable.
            put_back()
            signal.raise_signal(number)
        elif not is_stopping:
            is_stopping = True
            request_stop()
        elif not is_a_repeat and number != _HANGUP:
            raise KeyboardInterrupt  # Not for a terminal that closes while the run is saved.

    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handle) for number in stop_signals()}
    try:
        yield
    finally:
        if not (is_stopping and _expects_repeats):
            put_back()
