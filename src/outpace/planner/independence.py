"""Find out, in every run, whether a plan's copies would disturb each other."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from outpace.config.schema import Settings
from outpace.planner import interference
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements, Job
from outpace.planner.verdicts import ONE_SERVER
from outpace.utils.machine import free_memory
from outpace_worker.checks import shared_state
from outpace_worker.checks.shared_state import (
    APART,
    NEEDS_MAIN_THREAD,
    SHARED,
    TOO_SLOW_TO_TEST,
    UNREPEATABLE,
)
from outpace_worker.errors import EnvError, Fault, UsageError


def with_sharing(instances: EnvProbe, job: Job, env: EnvMeasurements) -> EnvMeasurements:
    """Test two copies in one process, unless it is quicker to give each a process."""
    seconds, threads = _time_allowed(job, env), env.wants_threads(job.settings.env_threads)
    least = (shared_state.LEAST_STEPS * env.step + env.reset) * shared_state.PLAYS
    if least > seconds:
        return replace(env, sharing=TOO_SLOW_TO_TEST)
    before = instances.footprint().bytes()
    try:
        with instances.hurried(env.reset_tail + env.step_tail):
            _, making, problem = _checked(instances, instances.ask("grow", 2))
            if problem:
                raise EnvError(problem)
            grown = max(0, instances.footprint().bytes() - before)
            seconds -= (shared_state.PLAYS + 1) * making
            verdict = TOO_SLOW_TO_TEST
            if seconds > 0:
                verdict = _checked(instances, instances.ask("sharing", seconds, threads))
    except EnvError as error:
        instances.keep_apart()
        return replace(env, sharing=SHARED, refusal=error.problem)
    if verdict not in (APART, NEEDS_MAIN_THREAD):
        instances.keep_apart()
        return replace(env, sharing=verdict)
    env = replace(env, needs_main_thread=verdict == NEEDS_MAIN_THREAD)
    return replace(env, sharing=APART, instance_bytes=grown, making=making)


def may_interfere(env: EnvMeasurements) -> bool:
    """Whether copies might reach the same state, though each has a process."""
    has_failed = env.sharing in (SHARED, UNREPEATABLE) and not env.runs_as
    return env.sharing != APART and (env.may_be_one_server or has_failed)


def is_asked_for(settings: Settings) -> bool:
    """Whether the user asked for several copies."""
    return max(settings.envs or 0, settings.workers or 0) > 1


def need_one_instance(instances: EnvProbe, settings: Settings, env: EnvMeasurements) -> bool:
    """Test the first two workers' copies. It refuses, if the user asked for several."""
    is_in_doubt = env.may_be_one_server and not is_asked_for(settings)

    def ask(worker: int, *question: Any) -> Any:
        if isinstance(answer := instances.ask_one(worker, *question), Fault):
            raise EnvError(answer.problem)
        return answer

    try:
        with instances.hurried(env.reset_tail + env.step_tail):
            found = interference.verdict(ask, is_thorough=not is_in_doubt)
    except EnvError:  # Training will restart it, or say why it cannot.
        return is_in_doubt
    if found == SHARED and is_asked_for(settings):
        raise UsageError(
            f"{ONE_SERVER}, so their episodes would be mixed up. Start a server for each copy and "
            "pick it by an `index` parameter of the env, or leave --envs and --workers unset."
        )
    return found == SHARED or (is_in_doubt and found != APART)


def _checked(instances: EnvProbe, answer: Any) -> Any:
    """A fault in a worker is the test's result, and is not counted as a restart."""
    if isinstance(answer, Fault):
        raise EnvError(instances.faults.pop().problem)
    return answer


def _time_allowed(job: Job, env: EnvMeasurements) -> float:
    settings = job.settings
    if settings.deterministic:  # No clock may choose the plan.
        return math.inf
    envs = settings.envs or 0
    is_stuck = job.kinds == ("inline",) or envs * env.process_bytes > free_memory() / 2
    is_needed = settings.workers or (envs and is_stuck)
    return shared_state.LONG_TEST if is_needed else shared_state.QUICK_TEST
