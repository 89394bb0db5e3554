"""Measure an env once, for those that will run it elsewhere: on a cluster, or in many trials."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from outpace.config.plan import acting_only
from outpace.config.schema import Settings
from outpace.nn.policy import NetworkSpec
from outpace.planner import independence, measure_env
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements, PlanRequest
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class InspectedEnv:
    spec: Spec
    fixed_num_envs: int | None
    is_atari: bool
    resolved_env_args: dict[str, Any]  # Env arguments that the first instance found out.
    env: EnvMeasurements
    cores: int  # This and `free_bytes` are of the machine that measured.
    free_bytes: int


def inspect_env(settings: Settings) -> InspectedEnv:
    """Every env instance is closed again before it returns."""
    unplanned = settings.without("plan", "workers", "envs", "ray").updated(native_vector=False)
    with closing(EnvProbe(unplanned)) as probe:
        host = probe.host
        network = NetworkSpec(host.spec, ())
        job = PlanRequest(unplanned, network, probe.kinds, host.fixed_num_envs, host.is_atari)
        users_job = replace(job, settings=settings)
        env = measure_env.measure(probe, job, thorough=False)
        if not (job.fixed_num_envs or settings.max_copies == 1):
            if not (env.has_children or env.is_connected):
                one_worker = acting_only("central", 2, 1, "compiled")
                env = independence.check_sharing(probe, job, env, one_worker) or env
            will_have_many = independence.asks_for_many(settings) or not env.may_be_one_server
            if probe.has_workers and will_have_many:
                two_workers = acting_only("central", 2, 2, "compiled")
                env = independence.check_interference(probe, users_job, env, two_workers) or env
    return InspectedEnv(
        host.spec, host.fixed_num_envs, host.is_atari, host.resolved_env_args, env,
        usable_cores(), free_memory(),
    )  # fmt: skip
