"""Notice whether other programs took CPU time while something was timed."""

from __future__ import annotations

import os
import time

import psutil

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
    cpus = psutil.cpu_times(percpu=True)
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cpus))
    ours = [cpu for number, cpu in enumerate(cpus) if number in usable]
    return time.perf_counter(), time.process_time(), sum(c.user + c.system for c in ours)
