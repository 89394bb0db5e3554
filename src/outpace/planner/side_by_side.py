"""Measure what one run uses, and decide how many like it fit on the machine at once."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import psutil

from outpace.config.schema import Settings
from outpace.planner.inspection import InspectedEnv

_CORE_HEADROOM = 1.25  # Another run may keep more cores busy than the measured one did.
_MEMORY_SHARE = 0.6


class Usage(NamedTuple):
    device: str
    cores: float | None
    bytes: int


class UsageMeter:
    """For a process and its descendants, from the first call of `measure` to the latest."""

    def __init__(self, pid: int) -> None:
        self.busy_cores: float | None = None
        self.peak_bytes = 0
        self._pid = pid
        self._first_sample: tuple[float, float] | None = None

    def measure(self) -> None:
        cpu_seconds, memory, root = 0.0, 0, psutil.Process(self._pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, memory)
        if self._first_sample is None:
            self._first_sample = cpu_seconds, perf_counter()
        else:
            first_cpu_seconds, first_time = self._first_sample
            self.busy_cores = (cpu_seconds - first_cpu_seconds) / (perf_counter() - first_time)


def jobs_that_fit(run: Usage, inspected: InspectedEnv, settings: Settings) -> tuple[int, str]:
    """Return how many runs like this one fit side by side, and the reason in case it is one."""
    env, cores = inspected.env, physical_cores()
    if settings.ray or run.device != "cpu":
        return 1, f"they would share the {'cluster' if settings.ray else 'GPU'}"
    is_limited = env.takes_index or env.runs_as or settings.max_copies
    if is_limited or env.is_connected or env.may_be_one_server:
        return 1, "their env instances might use the same port or server"
    if not cores or run.cores is None:
        return 1, "they might compete for cores"
    threads = len(cores[0])  # Hardware threads slow each other, so a job gets whole cores.
    cpus_per_job = threads * max(1, math.ceil(_CORE_HEADROOM * run.cores / threads - 1 / 4))
    by_cores = inspected.cores // cpus_per_job
    by_memory = int(_MEMORY_SHARE * inspected.free_bytes / run.bytes)
    scarce = "cores" if by_cores < 2 else "memory"
    return max(1, min(by_cores, by_memory)), f"each takes over half of the {scarce}"


def physical_cores() -> list[list[int]]:
    """Return the CPUs of each physical core, or nothing if the system cannot pin a process."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())
