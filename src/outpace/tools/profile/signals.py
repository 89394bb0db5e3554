"""Make sure that a signal to `outpace profile` reaches the script exactly once."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_OTHER_SIGNALS = ("SIGUSR1", "SIGUSR2")  # A cluster's scheduler sends these to warn the script.
# The detector exits with 0 when its input is closed, unless a signal has killed it first.
_DETECTOR = "import os, signal; signal.signal(signal.SIGINT, signal.SIG_DFL); os.read(0, 1)"


class SignalForwarder:
    """Forwards to the script the signals that it has not received already.

    The script shares this process's group, so that it keeps the terminal. A signal to the group,
    such as Ctrl-C, reaches the script directly, and a signal to this process alone does not. To
    tell them apart, an idle detector process runs in the group. Only the first kind kills it.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._detector: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        names = [name for name in _STOP_SIGNALS + _OTHER_SIGNALS if hasattr(signal, name)]
        # An ignored signal stays ignored, as nohup intends. But --duration needs SIGINT to work.
        old_handlers = {
            number: signal.signal(number, self._receive)
            for number in (getattr(signal, name) for name in names)
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
        }
        self._detector = _start_detector() if os.name == "posix" else None
        try:
            yield
        finally:
            if self._detector:
                self._detector.kill()
                self._detector.communicate()
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    @property
    def has_pending(self) -> bool:
        return bool(self._received)

    def forward(self, processes: Callable[[], list[psutil.Process]]) -> bool:
        """Forward the pending signals, and return whether any of them asks the script to stop."""
        received, self._received = self._received, []
        if received and not self._was_sent_to_group():
            for number in received:
                send_signal(number, processes() if number == signal.SIGINT else processes()[:1])
        return any(signal.Signals(number).name in _STOP_SIGNALS for number in received)

    def _receive(self, number: int, _: Any) -> None:
        self._received.append(number)

    def _was_sent_to_group(self) -> bool:
        if self._detector is None:  # On Windows, Ctrl-C reaches every process of the console.
            return True
        used, self._detector = self._detector, _start_detector()
        used.communicate()
        return used.returncode != 0


def send_signal(number: int, processes: list[psutil.Process]) -> None:
    """Like Ctrl-C, SIGINT skips the descendants that have left the terminal's process group."""
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if os.name != "posix":
                process.terminate()
            elif number != signal.SIGINT or process is processes[0] or _is_in_our_group(process):
                process.send_signal(number)


def _start_detector() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _DETECTOR],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _is_in_our_group(process: psutil.Process) -> bool:
    return os.getpgid(process.pid) == os.getpgrp()
