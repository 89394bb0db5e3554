"""Name the other programs that use the cores while something is measured."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict

import psutil

CAUSE = "Other programs are using the CPU"
FIX = "Stop them or move them to other cores, unless they are your simulator. Then measure again."
_MIN_CORES, _MAX_NAMED = 0.1, 3


class OtherPrograms:
    """Those that this process did not start, and that it can see."""

    def __init__(self) -> None:
        self._began, self._before = time.perf_counter(), _cpu_seconds()

    def cores_by_name(self) -> dict[str, float]:
        """The busiest few since this was created, the busiest first."""
        seconds, cores = time.perf_counter() - self._began, defaultdict[str, float](float)
        for process, used in _cpu_seconds().items():
            if (share := (used - self._before.get(process, 0.0)) / seconds) > _MIN_CORES / 10:
                with contextlib.suppress(psutil.Error, OSError):
                    cores[_name_of(process)] += share if _shares_our_cores(process) else 0.0
        busiest = sorted(cores.items(), key=lambda item: -item[1])[:_MAX_NAMED]
        return {name: share for name, share in busiest if share > _MIN_CORES}


def listed(cores_by_name: dict[str, float]) -> str:
    return ", ".join(f"{name} ({cores:.1f})" for name, cores in cores_by_name.items())


def _cpu_seconds() -> dict[psutil.Process, float]:
    ours = {psutil.Process(), *psutil.Process().children(recursive=True)}
    times = ((each, each.info["cpu_times"]) for each in psutil.process_iter(["cpu_times"]))
    return {each: own.user + own.system for each, own in times if own and each not in ours}


def _shares_our_cores(process: psutil.Process) -> bool:
    if not hasattr(os, "sched_getaffinity"):
        return True
    return not os.sched_getaffinity(0).isdisjoint(process.cpu_affinity())


def _name_of(process: psutil.Process) -> str:
    """With a script's name, but no other argument, since a report is shared and may leak it."""
    scripts = [os.path.basename(word) for word in process.cmdline()[1:2] if word.endswith(".py")]
    return " ".join([process.name(), *scripts])
