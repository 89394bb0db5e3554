"""Look at an env once, for those who will run it elsewhere: on a cluster, or in many trials."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from outpace.machine import free_memory, usable_cores
from outpace.plan import acting_only
from outpace.planner import independence, shrink, survey
from outpace.planner.copies import Copies
from outpace.planner.facts import UNTESTED, EnvFacts, Job
from outpace.planner.verdicts import ONE_SERVER
from outpace.policies.contract import Network
from outpace.workers.crew import Crew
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
    image_size: tuple[int, int] | None = None  # A smaller one, at which its frames lose little.


def scout(given: Mapping[str, Any]) -> Scouted:
    """No copy is left when it returns."""
    anywhere = {k: v for k, v in given.items() if k not in ("plan", "workers", "envs", "ray")}
    anywhere["native_vector"] = False
    with closing(Copies(anywhere)) as copies:
        host = copies.host
        job = Job(anywhere, Network(host.spec, ()), copies.kinds, host.fixed_count, host.is_atari)
        asked = replace(job, given=given)
        small = shrink.harmless_size(copies, asked)
        env = survey.env_facts(copies, job, thorough=False)
        is_alone = job.fixed_count or given.get("max_copies") == 1
        if env.sharing == UNTESTED and not (is_alone or env.has_children or env.is_connected):
            env = independence.with_sharing(copies, job, env)
        has_many = independence.is_asked_for(given) or not env.may_be_one_server
        can_test = isinstance(copies.host, Crew) and not is_alone
        if can_test and has_many and independence.may_interfere(env):
            copies.place(acting_only("central", 2, 2, "compiled"))
            if independence.need_one_copy(copies, given, env):
                env = replace(env, most_copies=1, refusal=ONE_SERVER)
    here = usable_cores(), free_memory()
    return Scouted(host.spec, host.fixed_count, host.is_atari, host.settled, env, *here, small)
