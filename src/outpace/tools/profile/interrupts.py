"""End a script as Ctrl-C would, exactly once, and more firmly only if it takes no notice."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_PASSED_ON = ("SIGUSR1", "SIGUSR2")  # A cluster's warnings, which are the script's business.
# It sleeps until a signal ends it, or its input does.
_WITNESS = "import os, signal; signal.signal(signal.SIGINT, signal.SIG_DFL); os.read(0, 1)"


class Interrupts:
    """The script shares our process group, so that it keeps its terminal. A signal to the whole
    group, as Ctrl-C is, has then reached it already; one to us alone must be passed on. A third
    process in the group tells them apart, by dying of the first kind."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._witness: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        numbers = [getattr(signal, name) for name in _NAMES + _PASSED_ON if hasattr(signal, name)]
        # One that is ignored stays so, as under nohup; but a time limit needs SIGINT.
        caught = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._receive) for number in caught}
        self._summon_witness()
        try:
            yield
        finally:
            self._dismiss_witness()
            for number, handler in before.items():
                signal.signal(number, handler)

    @property
    def is_pending(self) -> bool:
        return bool(self._received)

    def pass_on(self, family: Callable[[], list[psutil.Process]]) -> bool:
        """Deliver what has come, and return whether it asks for an end."""
        received, self._received = self._received, []
        if received and not self._has_reached_the_group():
            for number in received:
                send(number, family() if number == signal.SIGINT else family()[:1])
        return any(signal.Signals(number).name in _NAMES for number in received)

    def _receive(self, number: int, _: Any) -> None:
        self._received.append(number)

    def _has_reached_the_group(self) -> bool:
        if self._witness is None:  # On Windows, Ctrl-C reaches every process of the console.
            return True
        try:
            self._witness.wait(0.1)
        except subprocess.TimeoutExpired:
            return False
        self._dismiss_witness()
        self._summon_witness()
        return True

    def _summon_witness(self) -> None:
        if os.name == "posix":
            command, nowhere = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.DEVNULL
            self._witness = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere
            )

    def _dismiss_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()


def send(number: int, processes: list[psutil.Process]) -> None:
    """Ctrl-C spares a process that has left the terminal's group, and so does this."""
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if os.name != "posix":
                process.terminate()
            elif number != signal.SIGINT or process is processes[0] or _is_in_our_group(process):
                process.send_signal(number)


def _is_in_our_group(process: psutil.Process) -> bool:
    return os.getpgid(process.pid) == os.getpgrp()
