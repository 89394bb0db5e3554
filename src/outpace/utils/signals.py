"""Turn Ctrl-C, a closed console, SIGTERM and SIGUSR1 into a request to stop safely."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
_HANGUP = getattr(signal, "SIGHUP", None)
# Signals this close together count as one, since a launcher may forward a signal that we also got.
_SAME_REQUEST_SECONDS = 1.0
_CTRL_CLOSE_EVENT = 2  # Logging off and shutting down have higher numbers.

_requested_at = -math.inf
_expects_repeats = False
_console_handlers: list[object] = []  # One must not be freed while Windows is calling it.


def stop_signals() -> list[signal.Signals]:
    """Return the stop signals that this system has. Under nohup, SIGHUP stays ignored."""
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    return [n for n in numbers if n != _HANGUP or signal.getsignal(n) != signal.SIG_IGN]


def expect_repeats() -> None:
    """Ignore duplicate signals, also before and after `stopping_on_signals`.

    Call this in a process whose parent forwards signals. A signal to the whole job then arrives
    twice, and the duplicate must not interrupt the cleanup.
    """
    global _expects_repeats
    _expects_repeats = True

    def handle(*_: object) -> None:
        if not _is_duplicate():
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)


def _is_duplicate() -> bool:
    """Record a signal, and return whether it is a duplicate of the previous one."""
    global _requested_at
    is_duplicate = time.monotonic() - _requested_at <= _SAME_REQUEST_SECONDS
    if not is_duplicate:
        _requested_at = time.monotonic()
    return is_duplicate


@contextmanager
def stopping_on_signals(
    request_stop: Callable[[], None], is_saving: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Call `request_stop` on a signal. Duplicates may call it again.

    A second request raises KeyboardInterrupt in case an env hangs, but not while `is_saving`.
    Closing the terminal is no second request.
    """
    is_stopping = False
    previous_handlers: dict[int, Any] = {}
    trainer_pid = os.getpid()

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, _: object) -> None:
        nonlocal is_stopping
        # A duplicate can run this handler again between any two lines, so their order matters.
        was_stopping = is_stopping
        is_duplicate = _is_duplicate()
        if os.getpid() != trainer_pid:  # A simulator that the env forked must stay killable.
            restore_handlers()
            signal.raise_signal(number)
        elif not was_stopping:
            is_stopping = True
            request_stop()
        elif not (is_duplicate or is_saving() or number == _HANGUP):
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        previous_handlers = {number: signal.signal(number, handle) for number in stop_signals()}
    try:
        with outliving_the_console(request_stop):
            yield
    finally:
        if not (is_stopping and _expects_repeats):
            restore_handlers()


@contextmanager
def outliving_the_console(request_stop: Callable[[], None]) -> Iterator[None]:
    """If the console is closed on Windows, call `request_stop`, and wait for the block to end.

    Windows ends the process as soon as the handler returns, and else after about five seconds.
    """
    if sys.platform != "win32":
        yield
        return
    has_ended = threading.Event()

    def handle(event: int) -> bool:
        if event < _CTRL_CLOSE_EVENT:  # Python turns Ctrl-C and Ctrl-Break into signals.
            return False
        request_stop()
        return has_ended.wait()

    handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)(handle)
    _console_handlers.append(handler)
    ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
    try:
        yield
    finally:
        has_ended.set()
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, False)
