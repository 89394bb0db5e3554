"""Decide how many trials run at a time, and on which cores."""

from __future__ import annotations

import logging
import math
import os
from pathlib import Path

from outpace.config.schema import Settings
from outpace.planner.inspection import InspectedEnv
from outpace.tools.tune.trials import Outcome
from outpace.utils.machine import usable_cores

_CORE_HEADROOM = 1.25  # Other settings may keep more cores busy than the first trial did.
_MEMORY_SHARE = 0.6

log = logging.getLogger("outpace")


def assign_cores(
    jobs: int | None, inspected: InspectedEnv, settings: Settings, measured: Outcome
) -> list[list[int]]:
    """Return the CPUs of each job. A job with an empty list is not pinned."""
    count, reason = (jobs, "--jobs is 1") if jobs else jobs_that_fit(measured, inspected, settings)
    if count == 1:
        log.info("Trials run one at a time, because %s.", reason)
        return [[]]
    log.info("Trials run %d at a time, on cores of their own.", count)
    cores = _physical_cores()
    while sum(map(len, cores[:-1])) >= usable_cores():  # A container's quota may allow fewer.
        cores.pop()
    if count > len(cores):
        cores = [[cpu] for core in cores for cpu in core]
    width = len(cores) // count
    shares = [cores[job * width : (job + 1) * width] for job in range(count)]
    return [[cpu for core in share for cpu in core] for share in shares]


def jobs_that_fit(trial: Outcome, inspected: InspectedEnv, settings: Settings) -> tuple[int, str]:
    """Return how many trials like this one fit side by side, and the reason in case it is one."""
    env, cores = inspected.env, _physical_cores()
    if settings.ray or trial.device != "cpu":
        return 1, f"they would share the {'cluster' if settings.ray else 'GPU'}"
    is_limited = env.takes_index or env.runs_as or settings.max_copies
    if is_limited or env.is_connected or env.may_be_one_server:
        return 1, "their env instances might use the same port or server"
    if not cores or trial.cores is None:
        return 1, "they might compete for cores"
    threads = len(cores[0])  # Hardware threads slow each other, so a job gets whole cores.
    cpus_per_job = threads * max(1, math.ceil(_CORE_HEADROOM * trial.cores / threads - 1 / 4))
    by_cores = inspected.cores // cpus_per_job
    by_memory = int(_MEMORY_SHARE * inspected.free_bytes / trial.bytes)
    scarce = "cores" if by_cores < 2 else "memory"
    return max(1, min(by_cores, by_memory)), f"one trial takes over half of the {scarce}"


def _physical_cores() -> list[list[int]]:
    """Return the CPUs of each physical core, or nothing if the system cannot pin a process."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())
