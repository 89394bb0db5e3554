"""Decide how many trials run at a time, and on which cores."""

from __future__ import annotations

import logging

from outpace.config.schema import Settings
from outpace.planner.inspection import InspectedEnv
from outpace.planner.side_by_side import Usage, jobs_that_fit, physical_cores
from outpace.tools.tune.trials import Outcome
from outpace.utils.machine import usable_cores

log = logging.getLogger("outpace")


def assign_cores(
    jobs: int | None, inspected: InspectedEnv, settings: Settings, measured: Outcome
) -> list[list[int]]:
    """Return the CPUs of each job. A job with an empty list is not pinned."""
    count, reason = jobs, "--jobs is 1"
    if not count:
        usage = Usage(measured.device, measured.cores, measured.bytes)
        count, reason = jobs_that_fit(usage, inspected, settings)
    if count == 1:
        log.info("Trials run one at a time, because %s.", reason)
        return [[]]
    log.info("Trials run %d at a time, on cores of their own.", count)
    cores = physical_cores()
    while sum(map(len, cores[:-1])) >= usable_cores():  # A container's quota may allow fewer.
        cores.pop()
    if count > len(cores):
        cores = [[cpu] for core in cores for cpu in core]
    width = len(cores) // count
    shares = [cores[job * width : (job + 1) * width] for job in range(count)]
    return [[cpu for core in share for cpu in core] for share in shares]
