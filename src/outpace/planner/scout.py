"""Look at an env once, for those who will run it elsewhere: on a cluster, or in many trials."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from outpace.collect.env_workers import EnvWorkers
from outpace.config.plan import acting_only
from outpace.config.schema import Settings
from outpace.nn.policy import NetworkSpec
from outpace.planner import image_size as shrink
from outpace.planner import independence, measure_env
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import UNTESTED, EnvMeasurements, Job
from outpace.planner.verdicts import ONE_SERVER
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class InspectedEnv:
    spec: Spec
    fixed_count: int | None
    is_atari: bool
    resolved_env_args: dict[str, Any]  # Env arguments that the first copy found out.
    env: EnvMeasurements
    cores: int  # Of the machine that looked, as is `free_bytes`.
    free_bytes: int
    image_size: tuple[int, int] | None = None  # A smaller one, at which its frames lose little.


def inspect_env(settings: Settings) -> InspectedEnv:
    """No copy is left when it returns."""
    anywhere = settings.without("plan", "workers", "envs", "ray").updated(native_vector=False)
    with closing(EnvProbe(anywhere)) as instances:
        host = instances.host
        job = Job(
            anywhere, NetworkSpec(host.spec, ()), instances.kinds, host.fixed_count, host.is_atari
        )
        asked = replace(job, settings=settings)
        small = shrink.harmless_size(instances, asked)
        env = measure_env.env_facts(instances, job, thorough=False)
        is_alone = job.fixed_count or settings.max_copies == 1
        if env.sharing == UNTESTED and not (is_alone or env.has_children or env.is_connected):
            env = independence.with_sharing(instances, job, env)
        has_many = independence.is_asked_for(settings) or not env.may_be_one_server
        can_test = isinstance(instances.host, EnvWorkers) and not is_alone
        if can_test and has_many and independence.may_interfere(env):
            instances.place(acting_only("central", 2, 2, "compiled"))
            if independence.need_one_instance(instances, settings, env):
                env = replace(env, most_instances=1, refusal=ONE_SERVER)
    here = usable_cores(), free_memory()
    return InspectedEnv(
        host.spec, host.fixed_count, host.is_atari, host.resolved_env_args, env, *here, small
    )
