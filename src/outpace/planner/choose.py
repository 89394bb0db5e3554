"""Choose a plan from measurements. Nothing here measures, starts or reads anything."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from outpace.config import defaults
from outpace.config.plan import MAX_WAITING_INSTANCES, Plan, check_workers, workers_for
from outpace.config.schema import Config
from outpace.planner import memory, slow_env_settings
from outpace.planner.independence_messages import refusal_to_share
from outpace.planner.measurements import (
    SIMULATOR_STEP,
    UNTESTED,
    CrashRisk,
    Device,
    EnvMeasurements,
    Machine,
    PlanRequest,
)
from outpace.planner.predict import Prediction, predict
from outpace.planner.rules import acting_device, default_overlap
from outpace.utils.format import counted, size
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import LIBRARY, PROGRAM

_MAX_INSTANCES = 256
_INSTANCES_PER_WORKER = (1, 2, 4, 8)
_MEMORY_SHARE = 0.8
_ACTOR_BYTES = {"compiled": 150e6, "torch": 400e6}  # The memory of an actor's libraries.
_ACTOR_LAUNCH_SECONDS = {"compiled": 1.0, "torch": 3.0}  # The time to import them.
_MIN_RUN_SECONDS = 60.0  # A time limit does not count start-up, so start-up matters less.
_STEPS_TO_A_RETURN = 200_000  # A low guess, since the cost of a slow start is certain.
_SLOW_SERIAL_STEP = 3e-3
_EXPENSIVE_MAKE_SECONDS = 0.2
_MANY_ACTIONS = 400
_UNSUPERVISED_DISCOUNT, _SHORT_RUN_SECONDS = 0.3, 15.0


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    config: Config
    prediction: Prediction
    bytes: float
    score: float  # Its rate, discounted for start-up time and for any harm to learning.


@dataclass(frozen=True)
class Decision:
    chosen: Candidate
    ranked: list[Candidate]  # Those that fit in memory, best first, without `changes`.
    changes: dict[str, int]  # To the learning settings.
    is_short_of_memory: bool


def choose(job: PlanRequest, env: EnvMeasurements, machine: Machine) -> Decision:
    candidates = sorted(_candidates(job, env, machine), key=lambda candidate: -candidate.score)
    ranked = [c for c in candidates if c.bytes <= _MEMORY_SHARE * machine.free_bytes]
    if not ranked:
        least = min(candidates, key=lambda candidate: candidate.bytes)
        is_estimate_uncertain = least.plan.instances_per_process > 1 and env.sharing == UNTESTED
        if least.plan.envs > 1 and not (
            is_estimate_uncertain and env.instance_bytes < machine.free_bytes / 2
        ):
            raise UsageError(
                f"{counted(least.plan.envs, 'env')} would need about {size(least.bytes)} of "
                f"memory, and {size(machine.free_bytes)} is free. Lower --envs, or leave it unset."
            )
        ranked = [least]
    best = ranked[0]
    changes = slow_env_settings.changes(job, best.plan, best.config, env, machine)
    config = job.config(envs=best.plan.envs, **changes)
    chosen = replace(
        best, config=config, prediction=predict(best.plan, config, job.network.spec, env, machine)
    )
    return Decision(chosen, ranked, changes, candidates[0].plan.envs > best.plan.envs)


def _candidates(job: PlanRequest, env: EnvMeasurements, machine: Machine) -> Iterator[Candidate]:
    base = job.config()
    is_overlap_open = base.plan == "auto" and base.overlap is None
    is_overlap_open &= not (base.deterministic or job.network.is_off_policy)
    configs: dict[int, Config] = {}
    for kind, envs, workers in sorted(set(_layouts(job, base, env, machine.cores))):
        if envs not in configs:
            configs[envs] = job.config(envs=envs)
        config = configs[envs]
        threaded = kind == "central" and envs > workers and not job.fixed_num_envs
        threaded &= not base.deterministic
        threaded &= env.gets_threads(base.env_threads)
        overlaps = [False, True] if is_overlap_open else [default_overlap(base, job.network, kind)]
        for overlap, (learning, wanted) in product(overlaps, _device_pairs(base, kind, machine)):
            acting = machine.device(acting_device(wanted.name, learning.name, kind, overlap))
            plan = Plan(
                kind, envs, workers, learning.name, learning.backend, overlap,
                acting.name, acting.act_backend, machine.cores, machine.cores, threaded,
                learning.cuda_graphs or acting.cuda_graphs, learning.mixed_precision,
            )  # fmt: skip
            plan = _with_threads(job, plan, config, env, machine)
            prediction = predict(plan, config, job.network.spec, env, machine)
            score = _score(job, plan, config, prediction.rate, env, machine.cores)
            yield Candidate(plan, config, prediction, _bytes(job, plan, config, env), score)


def _layouts(
    job: PlanRequest, base: Config, env: EnvMeasurements, cores: int
) -> Iterator[tuple[str, int, int]]:
    """Each possible kind of plan, with its numbers of envs and of workers."""
    if base.plan != "auto":  # The same as in `plan_by_rule`.
        most = 1 if job.fixed_num_envs else base.envs
        yield base.plan, base.envs, workers_for(base.plan, most, base.workers, cores)
        return
    counts = _env_counts(job, base, env, cores)
    check_workers(base.workers or 0, max(counts), job.fixed_num_envs is not None)
    may_share_process = env.sharing in (UNTESTED, INDEPENDENT) or job.fixed_num_envs
    kinds = job.kinds
    may_crash = env.has_crashed or env.runs_as == PROGRAM  # Only a worker can be restarted.
    if base.deterministic:  # Each kind gives different weights, so timings must not decide.
        needs_workers = env.waits or not may_share_process or may_crash
        kinds = ("central",) if needs_workers and "central" in kinds else kinds[:1]
    elif may_crash and len(kinds) > 1:
        kinds = tuple(kind for kind in kinds if kind != "inline")
    if (
        not may_share_process
        and (kinds == ("inline",) or base.workers)
        and job.settings.envs is None
    ):
        counts = [base.workers or 1]
    if kinds == ("inline",) and not may_share_process and min(counts) > 1:
        raise refusal_to_share(env.sharing, env.failure_reason)
    for kind, envs in product(kinds, counts):
        needs_own_process = envs <= _max_own_processes(env, cores)
        if kind == "inline":
            could_win = len(kinds) == 1 or not needs_own_process or env.step < _SLOW_SERIAL_STEP
            options = (
                {0}
                if (may_share_process and (could_win or job.fixed_num_envs)) or envs == 1
                else set()
            )
        elif (base.workers and may_share_process) or job.fixed_num_envs:
            options = {base.workers or 1} if (base.workers or 1) <= envs else set()
        elif not may_share_process or (needs_own_process and not base.env_threads):
            options = {envs}
        elif job.settings.envs is not None:
            options = {min(envs, w) for w in (*_worker_counts(cores), MAX_WAITING_INSTANCES)}
            options |= {envs} if envs <= _MAX_INSTANCES else set()
        else:
            options = {envs // each for each in _INSTANCES_PER_WORKER if envs % each == 0} | {1}
        yield from ((kind, envs, workers) for workers in options)


def _env_counts(job: PlanRequest, base: Config, env: EnvMeasurements, cores: int) -> list[int]:
    if job.fixed_num_envs or job.settings.envs is not None:
        return [base.envs]
    least = base.workers or 1
    most = min(
        defaults.for_training(job.settings) or _MAX_INSTANCES,
        env.max_instances or _MAX_INSTANCES,
    )
    if env.may_be_one_server:
        return [least]
    if base.deterministic:
        return [max(least, min(base.envs, most))]
    steps_per_env = base.algorithm.min_steps_per_env * job.network.spec.usual_agents
    useful = max(base.envs, base.rollout_steps // steps_per_env)
    if not base.algorithm.splits_rollouts:  # Its rollouts are short, and may grow to use each core.
        useful = max(useful, cores)
    most = min(most, useful, _max_own_processes(env, cores) or most)
    workers = [base.workers] if base.workers else _worker_counts(cores)
    counts = {w * each for w in workers for each in (*_INSTANCES_PER_WORKER, 16)}
    return sorted({count for count in counts if count <= most} | {max(least, most)})


def _max_own_processes(env: EnvMeasurements, cores: int) -> int:
    """A simulator's crash should affect only its own instance, so each gets a process."""
    return max(MAX_WAITING_INSTANCES, cores) if env.waits or env.has_children else 0


def _worker_counts(cores: int) -> list[int]:
    steps = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, cores - 2, cores - 1, cores)
    return sorted({count for count in steps if 1 <= count <= cores})


def _device_pairs(base: Config, kind: str, machine: Machine) -> Iterator[tuple[Device, Device]]:
    """A device for learning and one for acting. A device that the user named does both."""

    def named(name: str) -> list[Device]:
        wanted = "cuda:0" if name == "cuda" else name
        return [device for device in machine.devices if wanted in ("auto", device.name)]

    learners = named(base.device)
    if base.deterministic:  # The last is the GPU, if it was worth measuring.
        learners = learners[:1] if learners[0].act_backend == "compiled" else learners[-1:]
    for learning in learners:
        if kind == "actors":
            yield from (
                (learning, cpu) for cpu in named("cpu") if base.act_device in ("auto", "cpu")
            )
        elif base.act_device == "auto" and (base.device != "auto" or base.deterministic):
            yield learning, learning
        else:
            yield from ((learning, acting) for acting in named(base.act_device))


def _with_threads(
    job: PlanRequest, plan: Plan, config: Config, env: EnvMeasurements, machine: Machine
) -> Plan:
    """These are limits, since threads spin while they wait. Training finds the quickest count."""
    if config.deterministic:  # The number of threads changes how sums round.
        return plan
    acting, cores = machine.device(plan.act_device), machine.cores
    batch = plan.envs if plan.kind == "inline" else 1
    threads_help = acting.acting.seconds(batch) < 0.9 * acting.acting_alone.seconds(batch)
    plan = replace(plan, act_threads=cores if threads_help and not plan.overlap else 1)
    if not plan.overlap:
        return plan
    busy = predict(plan, config, job.network.spec, env, machine).busy_cores
    left = round(cores - busy) if plan.backend == "compiled" else math.floor(cores - max(1, busy))
    return replace(plan, learn_threads=max(1, left))


def _bytes(job: PlanRequest, plan: Plan, config: Config, env: EnvMeasurements) -> float:
    processes = max(1, plan.workers)
    instances = 0 if job.fixed_num_envs else (plan.envs - processes) * env.instance_bytes
    libraries = plan.workers * _ACTOR_BYTES[plan.act_backend] if plan.kind == "actors" else 0
    trainer = memory.needs(config, job.network, plan.kind, plan.overlap).min_bytes
    return (processes - 1) * env.process_bytes + instances + libraries + trainer


def _score(
    job: PlanRequest, plan: Plan, config: Config, rate: float, env: EnvMeasurements, cores: int
) -> float:
    """A plan's score: its steps per second, discounted for poorer samples, risk and start-up."""
    run_seconds = config.steps / rate if config.steps else max(config.time or 0, _MIN_RUN_SECONDS)
    if config.until_return is not None:
        run_seconds = min(config.steps or math.inf, _STEPS_TO_A_RETURN) / rate
    is_a_simulator = env.waits or env.has_children or env.step > SIMULATOR_STEP
    # Until a second instance has been made, most of the first one's time is assumed to be imports.
    making = env.making if is_a_simulator or env.sharing != UNTESTED else 0.0
    discount = _sample_quality(job, plan, env) / (1 + 0.003 * plan.workers)
    # Others may want the GPU, so it must be clearly faster.
    discount *= (1.0 if plan.device == "cpu" else 0.9) * (1.0 if plan.act_device == "cpu" else 0.97)
    is_a_library = env.runs_as == LIBRARY  # It is best stepped in the process that uses its images.
    if plan.kind == "inline":
        discount *= _crash_discount(job.risk, env, run_seconds)
        # A crash would restart every instance, and the measured instances must be made again.
        if not is_a_library:
            discount *= 0.6 if making > _EXPENSIVE_MAKE_SECONDS else 0.9 if is_a_simulator else 1.0
        start_up = 0.0 if is_a_library else plan.envs * making
    else:
        discount *= 1.0 if is_a_simulator and not is_a_library else 0.95
        launch = env.launch if plan.workers > 1 else 0.0
        if plan.kind == "actors":
            launch += _ACTOR_LAUNCH_SECONDS[plan.act_backend]
        start_up = launch * max(1, plan.workers / cores) + (plan.instances_per_process - 1) * making
    return rate * discount * run_seconds / (run_seconds + start_up)


def _sample_quality(job: PlanRequest, plan: Plan, env: EnvMeasurements) -> float:
    """How much a step helps learning, compared with a step under the default number of envs."""
    # Few instances give correlated steps. Many give short trajectories and larger rollouts.
    ratio = plan.envs * job.network.spec.usual_agents / defaults.ENVS
    quality: float = min(1.0 if env.max_rate else ratio**0.03, ratio**-0.1, 1.15 * ratio**-0.3)
    if plan.overlap and not job.network.is_off_policy:
        # Policy lag does more harm when an action has many dimensions.
        quality *= 0.95 / (1 + min(1.0, job.network.spec.action_size / _MANY_ACTIONS))
    return quality


def _crash_discount(risk: CrashRisk, env: EnvMeasurements, run_seconds: float) -> float:
    """The discount for `inline`. A short run has little to lose, and workers slow it most."""
    if risk.has_happened:
        return 0.0
    if not risk.ends_the_run or env.native_step is not None:  # A library's own env is trusted.
        return 1.0
    if risk.will_render:
        return 0.01
    return 1 - _UNSUPERVISED_DISCOUNT * min(1.0, run_seconds / _SHORT_RUN_SECONDS)
