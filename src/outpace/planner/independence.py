"""Test, in every run, whether a plan's env instances would disturb each other.

Each check returns new measurements, or None if the plan does not need it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from outpace.config.plan import Plan
from outpace.config.schema import Settings
from outpace.planner import interference
from outpace.planner.env_probe import EnvProbe
from outpace.planner.independence_messages import ONE_SERVER
from outpace.planner.measurements import UNTESTED, EnvMeasurements, PlanRequest
from outpace.utils.machine import free_memory
from outpace_worker.checks import shared_state
from outpace_worker.checks.shared_state import (
    INDEPENDENT,
    NEEDS_MAIN_THREAD,
    SHARED,
    TOO_SLOW_TO_TEST,
    UNREPEATABLE,
)
from outpace_worker.errors import EnvError, Fault, UsageError


def check_sharing(
    probe: EnvProbe, job: PlanRequest, env: EnvMeasurements, plan: Plan
) -> EnvMeasurements | None:
    """Test two instances in one process, unless it is quicker to give each its own process."""
    if plan.instances_per_process == 1 or env.sharing != UNTESTED or job.fixed_num_envs:
        return None
    seconds, threads = _time_allowed(job, env), env.wants_threads(job.settings.env_threads)
    if (shared_state.MIN_STEPS * env.step + env.reset) * shared_state.ROLLOUTS > seconds:
        return replace(env, sharing=TOO_SLOW_TO_TEST)

    def ask(*question: Any) -> Any:
        """A fault in a worker is the test's result, so it is not counted as a restart."""
        if isinstance(answer := probe.ask(*question), Fault):
            raise EnvError(probe.faults.pop().problem)
        return answer

    bytes_before = probe.process_usage().bytes()
    try:
        with probe.short_timeout(env):
            _, making, problem = ask("make_instances", 2)
            if problem:
                raise EnvError(problem)
            instance_bytes = max(0, probe.process_usage().bytes() - bytes_before)
            seconds -= (shared_state.ROLLOUTS + 1) * making
            verdict = ask("sharing", seconds, threads) if seconds > 0 else TOO_SLOW_TO_TEST
    except EnvError as error:
        probe.replace_first_instance()
        return replace(env, sharing=SHARED, failure_reason=error.problem)
    if verdict not in (INDEPENDENT, NEEDS_MAIN_THREAD):
        probe.replace_first_instance()
        return replace(env, sharing=verdict)
    env = replace(env, needs_main_thread=verdict == NEEDS_MAIN_THREAD)
    return replace(env, sharing=INDEPENDENT, instance_bytes=instance_bytes, making=making)


def check_interference(
    probe: EnvProbe, job: PlanRequest, env: EnvMeasurements, plan: Plan
) -> EnvMeasurements | None:
    """Test two instances in two workers. Raises if they interfere and the user asked for many."""
    has_shared_state = env.sharing in (SHARED, UNREPEATABLE) and not env.runs_as
    may_interfere = env.sharing != INDEPENDENT and (env.may_be_one_server or has_shared_state)
    if plan.workers < 2 or env.is_interference_tested or not may_interfere:
        return None
    env = replace(env, is_interference_tested=True)
    probe.place(plan)
    if _needs_one_instance(probe, job.settings, env):
        return replace(env, max_instances=1, failure_reason=ONE_SERVER)
    if job.settings.deterministic:  # Only two of the instances have taken steps.
        probe.stop_workers()
    probe.place(plan)  # Replaces any worker that failed.
    return env


def asks_for_many(settings: Settings) -> bool:
    return max(settings.envs or 0, settings.workers or 0) > 1


def _needs_one_instance(probe: EnvProbe, settings: Settings, env: EnvMeasurements) -> bool:
    needs_proof = env.may_be_one_server and not asks_for_many(settings)

    def ask(worker: int, *question: Any) -> Any:
        if isinstance(answer := probe.ask_worker(worker, *question), Fault):
            raise EnvError(answer.problem)
        return answer

    try:
        with probe.short_timeout(env):
            verdict = interference.verdict(ask, is_thorough=not needs_proof)
    except EnvError:  # Training will restart the env, or say why it cannot.
        return needs_proof
    if verdict == SHARED and asks_for_many(settings):
        raise UsageError(
            f"{ONE_SERVER}, so their episodes would be mixed up. Start a server for each instance "
            "and pick it by an `index` parameter of the env, or leave --envs and --workers unset."
        )
    return verdict == SHARED or (needs_proof and verdict != INDEPENDENT)


def _time_allowed(job: PlanRequest, env: EnvMeasurements) -> float:
    settings = job.settings
    if settings.deterministic:  # The plan must not depend on a clock.
        return math.inf
    envs = settings.envs or 0
    must_share = job.kinds == ("inline",) or envs * env.process_bytes > free_memory() / 2
    is_needed = settings.workers or (envs and must_share)
    return shared_state.LONG_TEST if is_needed else shared_state.QUICK_TEST
