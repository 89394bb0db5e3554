"""How much of the CPUs and GPUs the script's processes use, as seen from outside."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from outpace.tools.profile.samples import MOST_POINTS

_MOST_COST = 0.003  # Of a core.
_WANTS_A_CORE = 0.1  # The share of the time for which a busy thread runs, or queues to.


class Reading(NamedTuple):
    end: float
    seconds: float
    cores: float  # Busy ones.
    queued: float  # Threads that wait for a core. Only Linux tells.
    threads: float  # Busy ones, in all.
    pool: float  # The most busy threads in one process.
    system: float  # Cores busy in the kernel.
    gpu: float | None  # The share of the time for which the busiest one worked.


@dataclass(frozen=True)
class Usage:
    cores: int
    busy_cores: float = 0.0
    queued: float = 0.0
    busy_threads: float = 0.0
    pool: float = 0.0
    system: float = 0.0  # The kernel's share of the CPU time.
    gpu: str | None = None
    gpu_busy: float | None = None


class Monitor:
    def __init__(self, pid: int) -> None:
        self.readings: list[Reading] = []
        self._root = psutil.Process(pid)
        self._gpus = _Gpus()
        self._cpu: dict[psutil.Process, tuple[float, float]] = {}
        self._threads: dict[str, tuple[float, float]] = {}
        self._read_at = self._due = 0.0

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self._root, *self._root.children(recursive=True)]
        return []

    def last_seen(self) -> list[psutil.Process]:
        return list(self._cpu)

    def read(self, now: float) -> None:
        if now < self._due:
            return
        began, seconds = time.thread_time(), now - self._read_at
        threads: dict[str, tuple[float, float]] = {}
        cpu, busy, queued = {}, [0], 0.0
        for process in self.family():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                cpu[process] = process.cpu_times()[:2]
                own = _schedules(process.pid)
                spent = [_since(times, self._threads.get(name)) for name, times in own.items()]
                busy.append(sum(sum(times) > _WANTS_A_CORE * seconds for times in spent))
                queued += sum(waited for _, waited in spent)
                threads |= own
        used = [_since(times, self._cpu.get(process)) for process, times in cpu.items()]
        if cpu and seconds > 0:
            user, system = (sum(column) / seconds for column in zip(*used, strict=True))
            load = user + system, queued / seconds, sum(busy), max(busy), system
            self._keep(Reading(now, seconds, *load, self._gpus.busy()))
        self._cpu, self._threads, self._read_at = cpu, threads, now
        self._due = now + (time.thread_time() - began) / _MOST_COST

    def between(self, begin: float, end: float, cores: int) -> Usage:
        if not self.readings:
            return Usage(cores, gpu=self._gpus.name)
        inside = [r for r in self.readings if begin <= r.end - r.seconds / 2 <= end]
        mean = _mean(inside or self.readings[-1:])
        load = min(mean.cores, cores), mean.queued, mean.threads, mean.pool
        return Usage(cores, *load, mean.system / (mean.cores or 1), self._gpus.name, mean.gpu)

    def _keep(self, reading: Reading) -> None:
        readings = self.readings
        readings.append(reading)
        if len(readings) > 1 and readings[-2].seconds < reading.end / MOST_POINTS:
            readings[-2:] = [_mean(readings[-2:])]
        if len(readings) >= 2 * MOST_POINTS:
            self.readings = [_mean(readings[i : i + 2]) for i in range(0, len(readings), 2)]


class _Gpus:
    """NVIDIA's, among those that the script may use."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._handles: list[Any] = []
        import pynvml

        self._nvml = pynvml
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                names = str(index), pynvml.nvmlDeviceGetUUID(handle)
                if visible is None or any(name in visible.split(",") for name in names):
                    self._handles.append(handle)
                    self.name = self.name or pynvml.nvmlDeviceGetName(handle)

    def busy(self) -> float | None:
        with contextlib.suppress(self._nvml.NVMLError, ValueError):
            rates = map(self._nvml.nvmlDeviceGetUtilizationRates, self._handles)
            return float(max(rate.gpu for rate in rates)) / 100
        return None


def _schedules(pid: int) -> dict[str, tuple[float, float]]:
    """For each thread, the seconds that it has run and that it has queued for a core."""
    found = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            ran, waited = path.read_bytes().split()[:2]
            found[path.parent.name] = int(ran) / 1e9, int(waited) / 1e9
    return found


def _since(times: tuple[float, float], before: tuple[float, float] | None) -> tuple[float, float]:
    return (times[0] - before[0], times[1] - before[1]) if before else times


def _mean(readings: list[Reading]) -> Reading:
    seconds = sum(reading.seconds for reading in readings)

    def mean(name: str) -> float:
        return float(sum((getattr(r, name) or 0) * r.seconds for r in readings) / seconds)

    gpu = None if readings[-1].gpu is None else mean("gpu")
    load = mean("cores"), mean("queued"), mean("threads"), mean("pool"), mean("system")
    return Reading(readings[-1].end, seconds, *load, gpu)
