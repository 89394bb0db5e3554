"""Notice whether other programs took CPU time while something was timed."""

from __future__ import annotations

import time

from outpace.utils.machine import cpu_seconds_of_all

_MIN_CORES, _SHARE = 0.3, 0.1  # Other programs may use the larger of these.
_MIN_OWN_SHARE = 0.8


class Load:
    """Create it just before some work that keeps this process busy."""

    def __init__(self) -> None:
        self._began = _clocks()

    def was_busy(self, cores: int) -> bool:
        wall, own, total = (now - then for now, then in zip(_clocks(), self._began, strict=True))
        # A container's quota shows only as time in which this process did not run.
        was_throttled = own < _MIN_OWN_SHARE * wall
        return was_throttled or total - own > max(_MIN_CORES, _SHARE * cores) * wall


def _clocks() -> tuple[float, float, float]:
    """Wall time, this process's CPU time, and all of the CPU time on the cores that it may use."""
    return time.perf_counter(), time.process_time(), cpu_seconds_of_all()
