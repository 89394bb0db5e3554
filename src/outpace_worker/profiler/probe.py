"""Start the probe, again in a forked child, and have it report however the process ends."""

from __future__ import annotations

import atexit
import builtins
import functools
import os
import sys
import time
from _thread import get_ident
from typing import Any

from .counters import Ledger
from .discovery import Discovery
from .sampler import Sampler
from .timers import Meters

LAUNCHED = "launched"  # A file in the folder, which holds the time at which the clock starts.


def start(folder: str) -> None:
    try:
        with open(os.path.join(folder, LAUNCHED)) as file:
            launched = float(file.read())
    except OSError:  # The process runs as another user.
        return
    _Probe(folder, time.perf_counter() - (time.time() - launched))


class _Probe:
    def __init__(self, folder: str, clock_zero: float) -> None:
        self._folder, self._clock_zero = folder, clock_zero
        self._meters = Meters(lambda thread: Ledger(self._ledger_path(thread), clock_zero))
        self._discovery = Discovery(self._meters)
        self._begin()
        vars(sys)["_outpace_meters"] = self._meters
        vars(builtins)["__build_class__"] = self._discovery
        atexit.register(lambda: self._sampler.finish())
        self._finish_before_hard_exit()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _begin(self) -> None:
        # The time tells apart processes that had the same id.
        self._path = os.path.join(self._folder, f"{os.getpid()}-{time.time_ns()}")
        look_at_modules = self._discovery.look_at_modules
        self._sampler = Sampler(self._path, self._clock_zero, self._meters.ledgers, look_at_modules)

    def _after_fork(self) -> None:
        ledgers, thread = self._meters.ledgers, get_ident()
        inherited = ledgers.get(thread)
        ledgers.clear()
        self._begin()
        if inherited:  # The fork may have been inside a meter, which still holds this one.
            inherited.open(self._ledger_path(thread), self._clock_zero)
            ledgers[thread] = inherited

    def _ledger_path(self, thread: int) -> str:
        return f"{self._path}.{thread}.ledger"

    def _finish_before_hard_exit(self) -> None:
        """The workers of `multiprocessing` end that way."""
        leave = os._exit

        @functools.wraps(leave)
        def _exit(status: Any) -> Any:
            try:
                self._sampler.finish()
            finally:
                leave(status)

        _exit.__module__ = "os"
        os._exit = _exit
