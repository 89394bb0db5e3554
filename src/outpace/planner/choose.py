"""From facts to a plan. Nothing here measures, starts or reads anything."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from outpace.config import defaults
from outpace.config.plan import Plan, check_workers, workers_for
from outpace.config.schema import Config
from outpace.planner import memory, slow_env_settings
from outpace.planner.measurements import (
    SIMULATOR_STEP,
    UNTESTED,
    CrashRisk,
    Device,
    EnvMeasurements,
    Job,
    Machine,
)
from outpace.planner.predict import Prediction, predict
from outpace.planner.verdicts import refusal_to_share
from outpace.utils.format import counted, size
from outpace_worker.checks.shared_state import APART
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import LIBRARY, PROGRAM

MOST_WAITING_INSTANCES = 16  # Or the cores, if more. Each may be a whole simulator.
_MOST_INSTANCES = 256
_INSTANCES_A_WORKER = (1, 2, 4, 8)
_MEMORY_SHARE = 0.8
_ACTOR_BYTES = {"compiled": 150e6, "torch": 400e6}  # Its libraries,
_ACTOR_LAUNCH = {"compiled": 1.0, "torch": 3.0}  # and the time to import them.
_LEAST_HORIZON = 60.0  # Seconds. A run that is timed does not count its start, so that weighs less.
_STEPS_TO_A_RETURN = 200_000  # A guess, on the low side: a slow start is lost for certain.
_TOO_SLOW_IN_TURN = 3e-3
_COSTLY_MAKING = 0.2
_MANY_ACTIONS = 400
_UNSUPERVISED_DISCOUNT, _SHORT_RUN_SECONDS = 0.3, 15.0


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    config: Config
    prediction: Prediction
    bytes: float
    worth: float  # Its rate, less what it costs to start and to learning.


@dataclass(frozen=True)
class Decision:
    chosen: Candidate
    ranked: list[Candidate]  # All that fit, the best first, with the learning settings untouched.
    changes: dict[str, int]  # To the learning settings.
    is_short_of_memory: bool


def choose(job: Job, env: EnvMeasurements, machine: Machine) -> Decision:
    every = sorted(_candidates(job, env, machine), key=lambda candidate: -candidate.worth)
    ranked = [c for c in every if c.bytes <= _MEMORY_SHARE * machine.free_bytes]
    if not ranked:
        least = min(every, key=lambda candidate: candidate.bytes)
        can_learn_more = least.plan.instances_per_process > 1 and env.sharing == UNTESTED
        if least.plan.envs > 1 and not (
            can_learn_more and env.instance_bytes < machine.free_bytes / 2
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
    return Decision(chosen, ranked, changes, every[0].plan.envs > best.plan.envs)


def _candidates(job: Job, env: EnvMeasurements, machine: Machine) -> Iterator[Candidate]:
    base = job.config()
    configs: dict[int, Config] = {}
    for kind, envs, workers in sorted(set(_shapes(job, base, env, machine.cores))):
        if envs not in configs:
            configs[envs] = job.config(envs=envs)
        config = configs[envs]
        threaded = kind == "central" and envs > workers and not job.fixed_count
        threaded &= not base.deterministic
        threaded &= env.gets_threads(base.env_threads)
        overlaps = [False, True] if base.plan == "auto" else [bool(workers)]
        overlaps = [True] if job.network.is_off_policy else overlaps  # To fill idle time.
        if base.overlap is not None or base.deterministic:
            overlaps = [bool(base.overlap)]
        for overlap, (learning, acting) in product(overlaps, _placings(base, kind, machine)):
            plan = Plan(
                kind, envs, workers, learning.name, learning.backend, overlap,
                acting.name, acting.act_backend, machine.cores, machine.cores, threaded,
                learning.cuda_graphs or acting.cuda_graphs, learning.mixed_precision,
            )  # fmt: skip
            plan = _with_threads(job, plan, config, env, machine)
            prediction = predict(plan, config, job.network.spec, env, machine)
            worth = _worth(job, plan, config, prediction.rate, env, machine.cores)
            yield Candidate(plan, config, prediction, _bytes(job, plan, config, env), worth)


def _shapes(
    job: Job, base: Config, env: EnvMeasurements, cores: int
) -> Iterator[tuple[str, int, int]]:
    """Kinds, with their numbers of envs and of workers."""
    if base.plan != "auto":  # As `plan_by_rule` has it.
        most = 1 if job.fixed_count else base.envs
        yield base.plan, base.envs, workers_for(base.plan, most, base.workers, cores)
        return
    counts = _env_counts(job, base, env, cores)
    check_workers(base.workers or 0, max(counts), job.fixed_count is not None)
    may_pack = env.sharing in (UNTESTED, APART) or job.fixed_count
    kinds = job.kinds
    may_crash = env.has_crashed or env.runs_as == PROGRAM  # Only a worker can be restarted.
    if base.deterministic:  # The kinds give other weights, so no clock may choose among them.
        needs_workers = env.waits or not may_pack or may_crash
        kinds = ("central",) if needs_workers and "central" in kinds else kinds[:1]
    elif may_crash and len(kinds) > 1:
        kinds = tuple(kind for kind in kinds if kind != "inline")
    if not may_pack and (kinds == ("inline",) or base.workers) and job.settings.envs is None:
        counts = [base.workers or 1]
    if kinds == ("inline",) and not may_pack and min(counts) > 1:
        raise refusal_to_share(env.sharing, env.refusal)
    for kind, envs in product(kinds, counts):
        # A simulator's crash should cost only its own copy, and none be made just for a test.
        is_kept_apart = (env.waits or env.has_children) and envs <= max(
            MOST_WAITING_INSTANCES, cores
        )
        if kind == "inline":
            could_win = len(kinds) == 1 or not is_kept_apart or env.step < _TOO_SLOW_IN_TURN
            options = {0} if (may_pack and (could_win or job.fixed_count)) or envs == 1 else set()
        elif (base.workers and may_pack) or job.fixed_count:
            options = {base.workers or 1} if (base.workers or 1) <= envs else set()
        elif not may_pack or (is_kept_apart and not base.env_threads):
            options = {envs}
        elif job.settings.envs is not None:
            options = {min(envs, w) for w in (*_worker_counts(cores), MOST_WAITING_INSTANCES)}
            options |= {envs} if envs <= _MOST_INSTANCES else set()
        else:
            options = {envs // each for each in _INSTANCES_A_WORKER if envs % each == 0} | {1}
        yield from ((kind, envs, workers) for workers in options)


def _env_counts(job: Job, base: Config, env: EnvMeasurements, cores: int) -> list[int]:
    if job.fixed_count or job.settings.envs is not None:
        return [base.envs]
    least = base.workers or 1
    most = min(
        defaults.for_training(job.settings) or _MOST_INSTANCES,
        env.most_instances or _MOST_INSTANCES,
    )
    if env.may_be_one_server:
        return [least]
    if base.deterministic:
        return [max(least, min(base.envs, most))]
    steps_each = defaults.LEAST_STEPS_EACH[base.algo] * job.network.spec.usual_agents
    most = min(most, max(base.envs, base.rollout_steps // steps_each, cores * (base.algo != "ppo")))
    if env.waits or env.has_children:
        most = min(most, max(MOST_WAITING_INSTANCES, cores))
    workers = [base.workers] if base.workers else _worker_counts(cores)
    counts = {w * each for w in workers for each in (*_INSTANCES_A_WORKER, 16)}
    return sorted({count for count in counts if count <= most} | {max(least, most)})


def _worker_counts(cores: int) -> list[int]:
    steps = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, cores - 2, cores - 1, cores)
    return sorted({count for count in steps if 1 <= count <= cores})


def _placings(base: Config, kind: str, machine: Machine) -> Iterator[tuple[Device, Device]]:
    """A device for learning and one for acting. One that the user named serves both."""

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
    job: Job, plan: Plan, config: Config, env: EnvMeasurements, machine: Machine
) -> Plan:
    """Threads spin while they wait for each other, so they get only cores that are really free."""
    if config.deterministic:  # The number of threads changes how sums round.
        return plan
    acting, cores = machine.device(plan.act_device), machine.cores
    batch = plan.envs if plan.kind == "inline" else 1
    shares_well = acting.acting.seconds(batch) < 0.9 * acting.acting_alone.seconds(batch)
    plan = replace(plan, act_threads=cores if shares_well and not plan.overlap else 1)
    if not plan.overlap:
        return plan
    learner = machine.device(plan.device)
    if learner.learning.gradient_step > learner.learning_alone.gradient_step:
        # As on a busy machine. Else a plan would gain by wasting the cores that the threads get.
        return replace(plan, learn_threads=1)
    busy = predict(plan, config, job.network.spec, env, machine).busy_cores
    left = round(cores - busy) if plan.backend == "compiled" else math.floor(cores - max(1, busy))
    return replace(plan, learn_threads=max(1, left))


def _bytes(job: Job, plan: Plan, config: Config, env: EnvMeasurements) -> float:
    processes = max(1, plan.workers)
    instances = 0 if job.fixed_count else (plan.envs - processes) * env.instance_bytes
    libraries = plan.workers * _ACTOR_BYTES[plan.act_backend] * (plan.kind == "actors")
    trainer = memory.needs(config, job.network, plan.kind, plan.overlap).least_bytes
    return (processes - 1) * env.process_bytes + instances + libraries + trainer


def _worth(
    job: Job, plan: Plan, config: Config, rate: float, env: EnvMeasurements, cores: int
) -> float:
    """Steps that teach as much as those of the plainest plan, for each second from now on."""
    # Few copies give correlated steps. Many give short pieces of episode, and larger rollouts.
    many = plan.envs * job.network.spec.usual_agents / defaults.ENVS
    worth = min(1.0 if env.most_rate else many**0.03, many**-0.1, 1.15 * many**-0.3)
    if plan.overlap and not job.network.is_off_policy:
        # Steps that lag teach less, the more numbers their probability rests on.
        worth *= 0.95 / (1 + min(1.0, job.network.spec.action_size / _MANY_ACTIONS))
    # A GPU must earn its place: others may want it.
    worth *= (1.0 if plan.device == "cpu" else 0.9) * (1.0 if plan.act_device == "cpu" else 0.97)
    worth /= 1 + 0.003 * plan.workers
    is_a_simulator = env.waits or env.has_children or env.step > SIMULATOR_STEP
    # Until a second copy has been made, most of the first one's time is taken for imports.
    making = env.making if is_a_simulator or env.sharing != UNTESTED else 0.0
    lasts = config.steps / rate if config.steps else max(config.time or 0, _LEAST_HORIZON)
    if config.until_return is not None:
        lasts = min(config.steps or math.inf, _STEPS_TO_A_RETURN) / rate
    if plan.kind == "inline":
        worth *= _crash_discount(job.risk, env, lasts)
        # Its crash restarts every copy, and the copies that were measured would be made again.
        if env.runs_as != LIBRARY:  # That is best stepped where its images are wanted.
            worth *= 0.6 if making > _COSTLY_MAKING else 0.9 if is_a_simulator else 1.0
        starting = plan.envs * making * (env.runs_as != LIBRARY)
    else:
        worth *= 1.0 if is_a_simulator and env.runs_as != LIBRARY else 0.95
        launch = env.launch * (plan.workers > 1)
        launch += _ACTOR_LAUNCH[plan.act_backend] * (plan.kind == "actors")
        starting = launch * max(1, plan.workers / cores) + (plan.instances_per_process - 1) * making
    return float(rate * worth * lasts / (lasts + starting))


def _crash_discount(risk: CrashRisk, env: EnvMeasurements, run_seconds: float) -> float:
    """For `inline`. A run of a few seconds has little to lose, and workers would slow it most."""
    if risk.has_happened:
        return 0.0
    if not risk.ends_the_run or env.native_step is not None:  # A library's own env is trusted.
        return 1.0
    if risk.will_render:
        return 0.01
    return 1 - _UNSUPERVISED_DISCOUNT * min(1.0, run_seconds / _SHORT_RUN_SECONDS)
