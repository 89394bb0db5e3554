"""Measure, from outside, how much of the CPUs and GPUs the script's processes use."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from outpace.tools.profile.time_bins import TimeBins
from outpace.tools.report.other_programs import OtherPrograms
from outpace.utils.machine import cpu_seconds_of_all, usable_cores, usable_cpus
from outpace_worker.profiler.sampler import THREAD_NAME

_MAX_OWN_CPU = 0.003  # The share of a core that measuring may take.
_BUSY_THREAD = 0.1  # A thread is busy if it runs, or waits for a core, for this share of the time.

_TwoTimes = tuple[float, float]


@dataclass(frozen=True)
class MachineUsage:
    """Averages over a period. The three about threads are known only on Linux."""

    cores: int
    busy_cores: float = 0.0
    queued: float = 0.0  # Threads that wait for a core.
    busy_threads: float = 0.0
    largest_pool: float = 0.0  # The most busy threads in one process.
    kernel_share: float = 0.0  # Of the CPU time.
    other_cores: float = 0.0  # Busy with other programs.
    others: dict[str, float] = field(default_factory=dict)  # Their busiest, over the whole run.
    gpu: str | None = None
    gpu_busy: float | None = None  # The share of the time for which the busiest GPU worked.


class UsageMonitor:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._cores, self._gpus = usable_cores(), _NvidiaGpus()
        self._history: TimeBins[str] = TimeBins()  # Each measurement, times its seconds.
        self._latest: dict[str, float] = {}
        self._process_times: dict[psutil.Process, _TwoTimes] = {}  # User and kernel.
        self._thread_times: dict[str, _TwoTimes] = {}  # Running and queued.
        self._measured_at = self._due = 0.0
        self._others, self._others_by_name = OtherPrograms(), dict[str, float]()
        self._outside_cpu = cpu_seconds_of_all() - time.process_time()

    def stop(self) -> None:
        self._others_by_name = self._others.cores_by_name()

    @property
    def has_data(self) -> bool:
        return bool(self._latest)

    def processes(self) -> list[psutil.Process]:
        """Return the command's process, and then its descendants."""
        with contextlib.suppress(psutil.Error):
            return [self._root, *self._root.children(recursive=True)]
        return []

    def last_processes(self) -> list[psutil.Process]:
        """Return the processes at the last measurement. Some may have lost their parent since."""
        return list(self._process_times)

    def measure_if_due(self, now: float) -> None:
        if now < self._due or now <= self._measured_at:
            return
        own_cpu = time.thread_time()
        if amounts := self._measure(now - self._measured_at):
            self._history.add(self._measured_at, now, amounts)
            self._latest = amounts
        self._measured_at = now
        self._due = now + (time.thread_time() - own_cpu) / _MAX_OWN_CPU

    def between(self, start: float, end: float) -> MachineUsage:
        totals = self._history.between(start, end) or self._latest
        if not totals:
            return MachineUsage(self._cores, gpu=self._gpus.name)
        mean = {name: total / totals["seconds"] for name, total in totals.items()}
        return MachineUsage(
            self._cores,
            busy_cores=min(mean["cpu"], self._cores),
            queued=mean["queued"],
            busy_threads=mean["busy_threads"],
            largest_pool=mean["largest_pool"],
            kernel_share=mean["kernel"] / (mean["cpu"] or 1),
            other_cores=min(max(mean["other_cpu"], 0.0), self._cores),
            others=self._others_by_name,
            gpu=self._gpus.name,
            gpu_busy=mean.get("gpu"),
        )

    def _measure(self, seconds: float) -> dict[str, float]:
        """Return what was used in the `seconds` since the last measurement."""
        process_times: dict[psutil.Process, _TwoTimes] = {}
        thread_times: dict[str, _TwoTimes] = {}
        busy_threads, queued = [0], 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                process_times[process] = process.cpu_times()[:2]
                threads = _read_schedstat(process.pid)
                spent = _increases(threads, self._thread_times)
                busy_threads.append(sum(sum(times) > _BUSY_THREAD * seconds for times in spent))
                queued += sum(waited for _, waited in spent)
                thread_times |= threads
        used = _increases(process_times, self._process_times)
        self._process_times, self._thread_times = process_times, thread_times
        outside_before, self._outside_cpu = (
            self._outside_cpu,
            cpu_seconds_of_all() - time.process_time(),
        )
        if not used:
            return {}
        # Under a container's quota, other programs first fill the CPUs that are beyond it.
        beyond = (len(usable_cpus()) - self._cores) * seconds
        amounts = {
            "seconds": seconds,
            "cpu": sum(user + kernel for user, kernel in used),
            "kernel": sum(kernel for _, kernel in used),
            "other_cpu": self._outside_cpu - outside_before - sum(map(sum, used)) - beyond,
            "queued": queued,
            "busy_threads": sum(busy_threads) * seconds,
            "largest_pool": max(busy_threads) * seconds,
        }
        if (gpu := self._gpus.busy_share()) is not None:
            amounts["gpu"] = gpu * seconds
        return amounts


class _NvidiaGpus:
    """The NVIDIA GPUs that the script may use."""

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

    def busy_share(self) -> float | None:
        with contextlib.suppress(self._nvml.NVMLError, ValueError):
            rates = map(self._nvml.nvmlDeviceGetUtilizationRates, self._handles)
            return float(max(rate.gpu for rate in rates)) / 100
        return None


def _read_schedstat(pid: int) -> dict[str, _TwoTimes]:
    """Return the seconds that each thread has run, and has waited for a core."""
    found = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            if path.with_name("comm").read_bytes().strip() == THREAD_NAME.encode():
                continue  # It is ours, and on a busy machine it queues as much as the script's.
            ran, waited = path.read_bytes().split()[:2]
            found[path.parent.name] = int(ran) / 1e9, int(waited) / 1e9
    return found


def _increases(now: dict[Any, _TwoTimes], before: dict[Any, _TwoTimes]) -> list[_TwoTimes]:
    pairs = [(times, before.get(key, (0.0, 0.0))) for key, times in now.items()]
    return [(new[0] - old[0], new[1] - old[1]) for new, old in pairs]
