"""The plan that the user named, changed only so that copies do not disturb each other."""

from __future__ import annotations

import logging
from dataclasses import replace

from outpace.config.plan import Plan, allowed_kinds
from outpace.planner import independence, measure_env, verdicts
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import UNTESTED, EnvMeasurements, Job
from outpace.planner.rules import plan_by_rule
from outpace.utils.machine import usable_cores
from outpace_worker.checks.shared_state import APART

log = logging.getLogger("outpace")


def named_plan(instances: EnvProbe, job: Job) -> tuple[Plan, list[str]]:
    """With the reasons for any change."""
    plan, settings = _by_rule(job), job.settings
    if plan.envs == 1 or job.fixed_count:
        return plan, []
    is_packed, setting = plan.instances_per_process > 1, settings.env_threads
    may_thread = is_packed and plan.kind == "central" and not settings.deterministic
    env = measure_env.least_facts(instances, job, is_timed=False)
    may_be_a_client = not (env.takes_index or env.runs_as or env.sharing == APART)
    if (may_thread and setting is None) or (plan.workers > 1 and may_be_a_client):
        env = measure_env.least_facts(instances, job, is_timed=True)
    threads = may_thread and env.wants_threads(setting)
    if is_packed and env.sharing == UNTESTED:
        env = independence.with_sharing(instances, job.with_settings(env_threads=threads), env)

    reasons = []
    if is_packed and env.sharing != APART:
        plan = _with_a_process_each(job, plan, env)
        reasons = [verdicts.process_each(env.sharing, env.refusal, plan.envs)]
        if settings.envs is not None and (settings.workers is not None or job.kinds == ("inline",)):
            log.warning("%s", reasons[0])  # It has more workers than the user asked for.
    elif threads and env.needs_main_thread:
        plan = _by_rule(job.with_settings(workers=settings.workers or plan.envs))
        reasons = [verdicts.NO_THREADS]
    elif threads:
        plan = replace(plan, env_threads=True)

    if plan.workers > 1 and independence.may_interfere(env):
        instances.place(plan)
        if independence.need_one_instance(instances, settings, env):
            plan, reasons = (
                _by_rule(job.with_settings(envs=1, workers=1)),
                [verdicts.MAY_BE_ONE_SERVER],
            )
    if settings.deterministic and env.steps_seen:  # Or the number of workers could matter.
        instances.start_afresh()
    return plan, reasons


def _with_a_process_each(job: Job, plan: Plan, env: EnvMeasurements) -> Plan:
    if job.settings.envs is None:
        return _by_rule(job.with_settings(envs=max(1, plan.workers)))
    if plan.kind != "inline":
        return _by_rule(job.with_settings(workers=plan.envs))
    if "central" not in allowed_kinds(job.settings.without("plan")):
        raise verdicts.refusal_to_share(env.sharing, env.refusal)
    return _by_rule(replace(job.with_settings(workers=plan.envs), kinds=("central",)))


def _by_rule(job: Job) -> Plan:
    is_one_env = job.fixed_count is not None
    return plan_by_rule(job.config(), job.network, job.kinds[0], is_one_env, usable_cores())
