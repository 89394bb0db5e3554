"""The plan that the user named, changed only so that env instances do not disturb each other."""

from __future__ import annotations

import logging
from dataclasses import replace

from outpace.config.plan import Plan, allowed_kinds
from outpace.planner import independence, independence_messages, measure_env
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements, PlanRequest
from outpace.planner.rules import plan_by_rule
from outpace.utils.machine import usable_cores
from outpace_worker.checks.shared_state import INDEPENDENT

log = logging.getLogger("outpace")


def named_plan(probe: EnvProbe, job: PlanRequest) -> tuple[Plan, list[str]]:
    """Returns the plan, and the reasons for any change to it."""
    wanted, settings = _by_rule(job), job.settings
    if wanted.envs == 1 or job.fixed_num_envs:
        return wanted, []
    can_use_threads = wanted.instances_per_process > 1 and wanted.kind == "central"
    can_use_threads &= not settings.deterministic
    env = measure_env.measure_briefly(probe, job, takes_steps=False)
    may_be_a_client = not (env.takes_index or env.runs_as or env.sharing == INDEPENDENT)
    if (can_use_threads and settings.env_threads is None) or (
        wanted.workers > 1 and may_be_a_client
    ):
        env = measure_env.measure_briefly(probe, job, takes_steps=True)
    threads = can_use_threads and env.wants_threads(settings.env_threads)

    with_threads = job.with_settings(env_threads=threads)
    env = independence.check_sharing(probe, with_threads, env, wanted) or env
    plan, reasons = _as_sharing_allows(job, wanted, env, threads)
    env = independence.check_interference(probe, job, env, plan) or env
    if env.max_instances == 1:
        plan = _by_rule(job.with_settings(envs=1, workers=1))
        reasons = [independence_messages.MAY_BE_ONE_SERVER]
    if settings.deterministic and env.steps_seen:  # Or the number of workers could matter.
        probe.stop_workers()
    return plan, reasons


def _as_sharing_allows(
    job: PlanRequest, wanted: Plan, env: EnvMeasurements, threads: bool
) -> tuple[Plan, list[str]]:
    settings = job.settings
    if wanted.instances_per_process > 1 and env.sharing != INDEPENDENT:
        plan = _with_a_process_each(job, wanted, env)
        reason = independence_messages.process_each(env.sharing, env.failure_reason, plan.envs)
        if settings.envs is not None and (settings.workers is not None or job.kinds == ("inline",)):
            log.warning("%s", reason)  # There are more workers than the user asked for.
        return plan, [reason]
    if threads and env.needs_main_thread:
        plan = _by_rule(job.with_settings(workers=settings.workers or wanted.envs))
        return plan, [independence_messages.NO_THREADS]
    return replace(wanted, env_threads=threads), []


def _with_a_process_each(job: PlanRequest, plan: Plan, env: EnvMeasurements) -> Plan:
    if job.settings.envs is None:
        return _by_rule(job.with_settings(envs=max(1, plan.workers)))
    if plan.kind != "inline":
        return _by_rule(job.with_settings(workers=plan.envs))
    if "central" not in allowed_kinds(job.settings.without("plan")):
        raise independence_messages.refusal_to_share(env.sharing, env.failure_reason)
    return _by_rule(replace(job.with_settings(workers=plan.envs), kinds=("central",)))


def _by_rule(job: PlanRequest) -> Plan:
    is_vector_env = job.fixed_num_envs is not None
    return plan_by_rule(job.config(), job.network, job.kinds[0], is_vector_env, usable_cores())
