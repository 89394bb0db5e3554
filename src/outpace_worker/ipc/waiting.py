"""Waiting that costs no CPU, and time limits that a laptop's sleep does not use up."""

from __future__ import annotations

import os
from time import perf_counter
from typing import Any, Callable

_SPIN_SECONDS, _TIME_SLICE = 500e-6, 1e-3
_PAUSE_FACTOR = 20  # Spinning stops for so many times the delay that it caused.
_yield_cpu = getattr(os, "sched_yield", lambda: None)


class Waiter:
    """Waking a sleeping core can cost more than a step, so spin while answers come quickly."""

    def __init__(self, ready: Callable[[float | None], Any]) -> None:
        self.may_spin = False  # Only with a core to spare.
        self._ready = ready
        self._was_quick = False
        self._paused_until = 0.0

    def wait(self, timeout: float | None) -> Any:
        if not self.may_spin or timeout == 0:
            return self._ready(timeout)
        now = perf_counter()
        too_slow = now + _SPIN_SECONDS
        while self._was_quick and self._paused_until <= now < too_slow:
            ready = self._ready(0)
            if ready:
                return ready
            _yield_cpu()
            before, now = now, perf_counter()
            if now - before > _TIME_SLICE:  # Another program took the core, so none is spare.
                self._paused_until = now + _PAUSE_FACTOR * (now - before)
        ready = self._ready(timeout)
        self._was_quick = perf_counter() < too_slow
        return ready


class AwakeClock:
    """A clock for time limits, which must be read every `tick` seconds.

    A longer gap means that the job was suspended or the reader was busy, and counts as two ticks.
    """

    def __init__(self, timeout: float, now: Callable[[], float] = perf_counter) -> None:
        self.tick = min(0.1, timeout / 8)
        self._now = now
        self._read_at = now()
        self._seconds = 0.0

    def read(self) -> float:
        now = self._now()
        self._seconds += min(now - self._read_at, 2 * self.tick)
        self._read_at = now
        return self._seconds
