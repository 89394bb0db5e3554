"""Start the probe, restart it in a forked child, and flush its samples when the process exits."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import os
import signal
import sys
import time
from _thread import get_ident
from typing import Any

from .class_hook import ClassHook
from .counters import ThreadCounters
from .import_hook import ImportHook
from .sampler import StackSampler
from .timers import SYS_ATTRIBUTE, EnvTimer

LAUNCH_FILE = "launched"  # It holds the Unix time at which the command was launched.
INTERRUPTED_FILE = "interrupted"  # It exists once `--duration` has ended the script.


def start(folder: str) -> None:
    try:
        with open(os.path.join(folder, LAUNCH_FILE)) as file:
            launched = float(file.read())
    except OSError:  # This process runs as another user, and cannot use the folder.
        return
    _Probe(folder, launch=time.perf_counter() - (time.time() - launched))


class _QuietInterrupt(KeyboardInterrupt, SystemExit):
    pass


class _Probe:
    def __init__(self, folder: str, launch: float) -> None:
        self._folder, self._launch = folder, launch
        self._timer = EnvTimer(lambda thread: ThreadCounters(self._counters_path(thread), launch))
        self._start_sampler()
        vars(sys)[SYS_ATTRIBUTE] = self._timer
        vars(builtins)["__build_class__"] = ClassHook(self._timer)
        ImportHook(self._timer).install()
        atexit.register(lambda: self._sampler.finish())
        self._patch_os_exit()
        self._hide_our_interrupt()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _start_sampler(self) -> None:
        # The time is in the name because the system reuses process ids.
        self._prefix = os.path.join(self._folder, f"{os.getpid()}-{time.time_ns()}")
        self._sampler = StackSampler(self._prefix, self._launch, self._timer.threads)

    def _after_fork(self) -> None:
        threads, thread = self._timer.threads, get_ident()
        inherited = threads.get(thread)
        threads.clear()
        self._start_sampler()
        self._hide_it_in_a_child()
        if inherited:  # Reuse the object: a wrapper further up the stack may still refer to it.
            inherited.restart(self._counters_path(thread), self._launch)
            threads[thread] = inherited

    def _counters_path(self, thread: int) -> str:
        return f"{self._prefix}.{thread}.counters"

    def _hide_our_interrupt(self) -> None:
        """The user did not cause it, so its traceback would only look like an error."""
        real_hook = sys.excepthook

        def excepthook(kind: Any, error: Any, traceback: Any) -> None:
            if not (self._has_interrupted() and issubclass(kind, KeyboardInterrupt)):
                real_hook(kind, error, traceback)

        sys.excepthook = excepthook
        if "--multiprocessing-fork" in getattr(sys, "argv", ()):
            self._hide_it_in_a_child()

    def _hide_it_in_a_child(self) -> None:
        """`multiprocessing` prints a child's exception itself, unless that is a `SystemExit`."""

        def handle(*_: object) -> None:
            raise _QuietInterrupt if self._has_interrupted() else KeyboardInterrupt

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            with contextlib.suppress(ValueError):  # This is not the main thread.
                signal.signal(signal.SIGINT, handle)

    def _has_interrupted(self) -> bool:
        return os.path.exists(os.path.join(self._folder, INTERRUPTED_FILE))

    def _patch_os_exit(self) -> None:
        """Flush on `os._exit` too, since `multiprocessing` workers skip the atexit handlers."""
        real_exit = os._exit

        @functools.wraps(real_exit)
        def _exit(status: Any) -> Any:
            try:
                self._sampler.finish()
            finally:
                real_exit(status)

        _exit.__module__ = "os"
        os._exit = _exit
