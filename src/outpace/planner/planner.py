"""The way to a plan: probe the env, choose, test the choice, and start its env instances.

`plan=auto` chooses by predicted speed, a named plan by rule, and `--ray` by the cluster's size.
All three use the tests in `independence.py`, and give a `PlannedRun`.
"""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from outpace.config.plan import Plan
from outpace.config.schema import Config, Settings
from outpace.planner import memory
from outpace.planner.cache import Cache, Measured
from outpace.planner.drift import Drift
from outpace.planner.env_probe import EnvProbe
from outpace.planner.explain import reasons
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.independence_messages import process_each
from outpace.planner.measurements import CrashRisk, EnvMeasurements, PlanRequest
from outpace.planner.named import named_plan
from outpace.planner.planned_run import ROLLOUT_SIZES, PlannedRun
from outpace.planner.planning import AutoPlanner
from outpace.planner.ray import plan_on_ray
from outpace.planner.several_policies import most_expensive, with_every_policy
from outpace.utils.machine import free_memory
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, UsageError

_PLANNED_KEYS = ("envs", "overlap", "mixed_precision", *ROLLOUT_SIZES)

log = logging.getLogger("outpace")


def plan_run(settings: Settings, encoder: Any, stack: ExitStack, risk: CrashRisk) -> PlannedRun:
    """`stack` closes the envs."""
    if settings.ray:
        return with_every_policy(plan_on_ray(settings, encoder, stack), settings)
    cache = Cache(settings) if settings.plan == "auto" else None
    # Under `deterministic`, every run must put its envs through the same steps.
    cached = cache.read() if cache and not settings.deterministic else Measured()
    probe = EnvProbe(settings, expects_inline=cached.was_inline, has_crashed=risk.has_happened)
    stack.enter_context(closing(probe))
    job = replace(job_for(settings, encoder, probe), risk=risk)
    planned = _by_prediction(probe, job, cache, cached) if cache else _by_rule(probe, job)
    probe.report_faults()
    return with_every_policy(planned, settings)


def job_for(settings: Settings, encoder: Any, probe: EnvProbe) -> PlanRequest:
    """Refuses what no plan could run, before anything large is built."""
    host = probe.host
    job = PlanRequest.of(
        settings,
        encoder,
        most_expensive(host.spec),
        probe.kinds,
        host.fixed_num_envs,
        host.is_atari,
    )
    config = job.config()
    memory.rollout_capacity(config, job.network, job.kinds[0], False, free_memory())
    if host.steps_as_batch and (config.recycle_episodes or config.recycle_memory):
        raise UsageError("A vector env's instances cannot be recycled. Give a single env instead.")
    return job


def _by_prediction(probe: EnvProbe, job: PlanRequest, cache: Cache, cached: Measured) -> PlannedRun:
    auto = AutoPlanner(probe, job, cached.cpu)
    decision = auto.choose_and_verify()
    job, env, plan = auto.job, auto.env, decision.chosen.plan
    measured = Measured(auto.cpu, was_inline=plan.kind == "inline")
    can_cache = not (job.settings.deterministic or isinstance(auto.source_files, Fault))
    if can_cache and measured != cached:
        cache.write(measured, auto.source_files)
    if plan.workers > (job.settings.workers or math.inf):
        log.warning("%s", process_each(env.sharing, env.failure_reason, plan.envs))
    lines = reasons(job, env, auto.machine, decision, probe.worker_problem)
    if auto.algorithm_reason:
        lines.insert(1, auto.algorithm_reason)
    config = replace(decision.chosen.config, overlap=plan.overlap)
    if plan.device != "cpu":
        config = replace(config, mixed_precision=plan.mixed_precision)
    drift = Drift(decision.chosen.prediction, on_drift=cache.forget)
    return PlannedRun(
        host=probe.host,
        network=job.network,
        plan=plan,
        config=config,
        reasons=lines,
        allows_another_instance=_allows_another_instance(job, plan, config, env),
        planned_keys=tuple(filter(job.is_unset, _PLANNED_KEYS)),
        prediction=decision.chosen.prediction,
        measured_since=auto.began,
        on_metrics=lambda row, _: drift.check(row),
    )


def _by_rule(probe: EnvProbe, job: PlanRequest) -> PlannedRun:
    plan, lines = named_plan(probe, job)
    probe.place(plan)
    config = job.config(envs=plan.envs)
    return PlannedRun(
        host=probe.host,
        network=job.network,
        plan=with_fast_paths(plan, config, job.network),
        config=config,
        reasons=lines,
        allows_another_instance=_allows_another_instance(job, plan, config, None),
    )


def _allows_another_instance(
    job: PlanRequest, plan: Plan, config: Config, env: EnvMeasurements | None
) -> bool:
    """False where the new instance might be a second client of a single server."""
    limits = config.max_copies, env.max_instances if env else None
    wanted = plan.envs + (job.fixed_num_envs or 1)
    if is_instance(config.env) or any(limit and wanted > limit for limit in limits):
        return False
    can_have_many = plan.envs > 1 or bool(config.max_copies)
    if env is None:
        return can_have_many
    return (can_have_many or not env.may_be_one_server) and env.process_bytes < free_memory() / 2
