"""Look at an env once, for those who will run it elsewhere: on a cluster, or in many trials."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from outpace.machine import free_memory, usable_cores
from outpace.planner import survey
from outpace.planner.copies import Copies
from outpace.planner.facts import UNTESTED, EnvFacts, Job
from outpace.policies.contract import Network
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class Scouted:
    spec: Spec
    fixed_count: int | None
    is_atari: bool
    settled: dict[str, Any]  # Env arguments that the first copy found out.
    env: EnvFacts
    cores: int  # Of the machine that looked, as is `free_bytes`.
    free_bytes: int


def scout(given: Mapping[str, Any]) -> Scouted:
    """No copy is left when it returns."""
    anywhere = {k: v for k, v in given.items() if k not in ("plan", "workers", "envs", "ray")}
    anywhere["native_vector"] = False
    with closing(Copies(anywhere)) as copies:
        host = copies.host
        job = Job(anywhere, Network(host.spec, ()), copies.kinds, host.fixed_count, host.is_atari)
        env = survey.env_facts(copies, job, thorough=False)
        is_alone = job.fixed_count or given.get("max_copies") == 1 or env.has_children
        if env.sharing == UNTESTED and not (is_alone or env.is_connected):
            env = survey.with_sharing(copies, job, env)
    return Scouted(
        host.spec, host.fixed_count, host.is_atari, host.settled, env, usable_cores(), free_memory()
    )
