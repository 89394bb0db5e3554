"""Measure an env, in as little time as possible."""

from __future__ import annotations

from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

from outpace.config import defaults
from outpace.config.plan import tries_native
from outpace.data.rollout import Rollout
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import UNTESTED, EnvMeasurements, PlanRequest
from outpace_worker.checks.shared_state import INDEPENDENT, SHARED
from outpace_worker.checks.timing import CPU_TICK
from outpace_worker.errors import Fault
from outpace_worker.simulators.adapter import LIBRARY, PROGRAM

_FIRST_STEPS = 2  # They follow one untimed step.
_PLAY_SECONDS = (0.02, 0.6)  # The shortest and the longest time spent on _ENOUGH_STEPS.
_ENOUGH_STEPS = 300
_MAX_STEPS, _MAX_THOROUGH_STEPS = 3000, 20_000
_SCALING_SECONDS = 0.6
_POOR_SCALING = 0.65
_NATIVE_MAKING, _NATIVE_GROWTH = 0.3, 4
_PINGS = 15
_USUAL_ROUND_TRIP = 100e-6


def measure(probe: EnvProbe, job: PlanRequest, thorough: bool) -> EnvMeasurements:
    timings, has_crashed = _first_timings(probe)
    usage, making = probe.process_usage(), probe.ask("creation_info")
    has_children, is_connected = bool(usage.children()), usage.is_connected()
    process_bytes, children_cpu = usage.bytes(), 0.0
    least, most = (3 * each if thorough else each for each in _PLAY_SECONDS)
    seconds = min(max(least, _ENOUGH_STEPS * timings["step"]), most)
    seconds = max(seconds, most / 3) if has_children else seconds  # Their clocks are coarse.
    # Under `deterministic`, the number of steps taken here must not depend on a clock.
    if not job.settings.deterministic and timings["step"] * _FIRST_STEPS < most:
        max_steps = _MAX_THOROUGH_STEPS if thorough else _MAX_STEPS
        before = usage.children_cpu_seconds()
        longer = probe.ask("time_random_steps", seconds, 1, max_steps)
        if isinstance(longer, Fault):
            has_crashed |= longer.kind in (Fault.DIED, Fault.HUNG)
        else:
            steps = longer["steps_seen"] - timings["steps_seen"]
            children_cpu, timings = max(0.0, usage.children_cpu_seconds() - before) / steps, longer
    env = EnvMeasurements(
        **timings | making | {"step_cpu": timings["step_cpu"] + children_cpu},
        step_bytes=Rollout.row_bytes(job.network.spec),
        launch=probe.launch_seconds,
        process_bytes=process_bytes,
        instance_bytes=process_bytes,
        is_vector_env=job.fixed_num_envs is not None,
        has_children=has_children,
        is_connected=is_connected,
        has_crashed=has_crashed,
        sharing=_known_sharing(job, making["runs_as"]),
    )
    if job.settings.deterministic and CPU_TICK:  # There, a clock decided how many steps it took.
        probe.replace_first_instance()
    may_be_native = "inline" in job.kinds and tries_native(job.config()) and not job.fixed_num_envs
    is_native_tried = may_be_native and not env.may_be_one_server
    return _with_native(probe, job, env) if is_native_tried else env


def measure_briefly(probe: EnvProbe, job: PlanRequest, takes_steps: bool) -> EnvMeasurements:
    """What a named plan needs to know: from a reset and three steps, or with no step at all."""
    timings: dict[str, Any] = {"step": 0.0, "step_cpu": 0.0}
    if takes_steps:
        answer = probe.ask_with_retry("time_random_steps", 0.0, _FIRST_STEPS, _FIRST_STEPS)
        if not isinstance(answer, Fault):
            usage = probe.process_usage()
            timings = answer | {"is_connected": usage.is_connected()}
            timings |= {"has_children": bool(usage.children())}
            timings |= {"process_bytes": usage.bytes()}
    if isinstance(making := probe.ask("creation_info"), Fault):
        raise making.error()
    return EnvMeasurements(**timings | making, sharing=_known_sharing(job, making["runs_as"]))


def _known_sharing(job: PlanRequest, runs_as: str) -> str:
    if runs_as == LIBRARY:
        return SHARED
    is_known = runs_as == PROGRAM or job.is_atari or not job.settings.check_copies
    return INDEPENDENT if is_known else UNTESTED


def _with_native(probe: EnvProbe, job: PlanRequest, env: EnvMeasurements) -> EnvMeasurements:
    """Time the id's own vector env at two sizes, since a tick may cost hardly more for many."""

    def step(count: int) -> float | None:
        seconds = probe.ask("native_step", count) if count * env.making < _NATIVE_MAKING else None
        return None if isinstance(seconds, Fault) else seconds

    few = job.settings.envs or defaults.ENVS
    few_seconds = step(few)
    is_count_fixed = job.settings.envs is not None or job.settings.deterministic
    if (
        not few_seconds
        or is_count_fixed
        or not (many_seconds := step(many := _NATIVE_GROWTH * few))
    ):
        return replace(env, native_step=few_seconds)
    tick = min(max(0.0, (few_seconds - many_seconds) / (1 / few - 1 / many)), few * few_seconds)
    return replace(env, native_step=max(0.0, few_seconds - tick / few), native_tick=tick)


def _first_timings(probe: EnvProbe) -> tuple[dict[str, Any], bool]:
    """Time a reset and three steps. Also returns whether that took a second try."""
    timings = probe.ask("time_random_steps", 0.0, _FIRST_STEPS, _FIRST_STEPS)
    if not isinstance(timings, Fault):
        return timings, False
    if timings.kind in (Fault.RAISED, Fault.DIED):  # Simulators often fail once as they start.
        timings = probe.ask("time_random_steps", 0.0, _FIRST_STEPS, _FIRST_STEPS)
    if isinstance(timings, Fault):
        raise timings.error()
    return timings, True


def round_trip(probe: EnvProbe) -> float:
    def ping() -> float:
        began = perf_counter()
        probe.ask("ping")
        return perf_counter() - began

    return median(ping() for _ in range(_PINGS)) if probe.has_workers else _USUAL_ROUND_TRIP


def with_scaling(
    probe: EnvProbe, env: EnvMeasurements, workers: int, cores: int
) -> EnvMeasurements:
    """Step an instance in every worker at once. A lock, a server or a GPU may let only one work."""
    seconds = 0.2 if env.waits else 0.04
    if env.reset_tail + 4 * env.step > _SCALING_SECONDS:
        return env
    expected = min(workers, cores * env.step / max(env.step_cpu, 1e-9))
    gain = 0.0
    for _ in range(2):  # A machine's speed drifts, so a poor result is tried again.
        paces = probe.ask_all("seconds_per_step", seconds)
        alone = env.step if env.waits else probe.ask("seconds_per_step", seconds / 2)
        if any(isinstance(pace, Fault) for pace in (alone, *paces)):
            return env
        gain = max(gain, sum(alone / pace for pace in paces))
        if gain >= _POOR_SCALING * expected:
            return replace(env, scaling=(workers, gain))
    return replace(env, scaling=(workers, gain), max_rate=gain / env.seconds)
