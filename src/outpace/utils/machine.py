"""The cores and memory that this process may use, including a container's limits."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> set[int]:
    """Those that this process may run on. A quota may allow fewer at a time."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_seconds_of_all() -> float:
    """The CPU time of all programs on the usable CPUs."""
    usable, cpus = usable_cpus(), enumerate(psutil.cpu_times(percpu=True))
    busy = (cpu for number, cpu in cpus if number in usable)
    return float(sum(cpu.user + cpu.system + getattr(cpu, "nice", 0.0) for cpu in busy))


def seconds_queued() -> float:
    """How long this thread has waited for a core. Only Linux says."""
    numbers = _numbers(Path("/proc/thread-self/schedstat"))
    return numbers[1] / 1e9 if numbers else 0.0


def usable_cores() -> int:
    cores = len(usable_cpus())
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            # The cgroup's own usage figure includes file caches, which can be freed.
            free = min(free, limit - int(psutil.Process().memory_info().rss))
    return free


def _groups(controller: str) -> list[Path]:
    """Return the cgroups (v1 or v2) whose limits may apply to this process."""
    groups = [_CGROUPS, _CGROUPS / controller]
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(controller if controllers else "", path.lstrip("/"))
            groups += [_CGROUPS / part for part in (own, *own.parents)]
    return groups


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup file, without "max" and -1, which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
