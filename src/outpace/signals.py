"""Turn Ctrl-C, SIGTERM, SIGHUP and a scheduler's SIGUSR1 into a request to stop safely."""

from __future__ import annotations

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


def stop_signals() -> list[signal.Signals]:
    """Those that this system has. Under nohup, SIGHUP stays ignored."""
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    return [n for n in numbers if n != _HANGUP or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """A later second signal raises KeyboardInterrupt at once, to get out of an env that hangs."""
    first: list[float] = []
    before: dict[int, Any] = {}
    trainer = os.getpid()

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, _: object) -> None:
        if os.getpid() != trainer:  # A simulator that the env forked must stay killable.
            put_back()
            signal.raise_signal(number)
        elif not first:
            first.append(time.monotonic())
            request_stop()
        elif time.monotonic() - first[0] > _SAME_REQUEST_SECONDS and number != _HANGUP:
            raise KeyboardInterrupt  # Not for a terminal that closes while the run is saved.

    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handle) for number in stop_signals()}
    try:
        yield
    finally:
        put_back()
