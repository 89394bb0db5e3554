"""Predict how fast a plan would train. Times are in seconds per env step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from outpace.config import defaults
from outpace.config.plan import Plan, tries_native
from outpace.config.schema import Config
from outpace.planner.measurements import Acting, EnvMeasurements, Machine
from outpace_worker.spec import Spec

# What a step under `central` costs beyond the env and the policy, in round trips to a worker.
_TRAINER_ROUND, _TRAINER_MESSAGE, _WORKER_MESSAGE = 0.7, 0.5, 1.0
_QUICK_STEP = 200e-6  # A worker reports quicker steps together.
_FRAGMENTS_PER_UPDATE = 4  # From each actor.
_FRAGMENT_ROUND_TRIPS = 6.0  # Round trips to send a fragment. Merging it takes as many.
_COPY_RATE = 5e8  # Bytes a second: pickling, the socket and merging each copy a fragment.
_LOGGING = 4e-4  # For each update.
_COLD_CACHE_STEP, _COLD_CACHE_SLOWDOWN = 5e-3, 2.0  # After a step this long, the caches are cold.
_SHARED_CORE_SLOWDOWN = 1.5  # Acting also slows if workers use its core between its calls.
_BUSY_CORES_SLOWDOWN = 1.15  # Cores that are all busy share caches and memory.
_ACTOR_CONTENTION = 0.3  # What a PyTorch learner loses to actors that run its network beside it.
_STRAGGLER_SLOWDOWN = 1.15
_SMOOTH_MAX_POWER = 6  # Limits that are nearly equal get in each other's way.


@dataclass(frozen=True)
class Prediction:
    rate: float
    ceiling: float  # The rate with no policy at all, on the same cores and env instances.
    phases: dict[str, float]  # As a run logs them. They add up to 1 / rate.
    limit: str  # "env", "reset", "inference", "messages" or "learning".
    collecting: float  # The time of collection alone.
    updating: float  # The time of learning alone, at the least update ratio.
    busy_cores: float  # The cores that collection uses at this rate.
    update_ratio: float  # Gradient steps per env step.


class _Collection(NamedTuple):
    seconds: float
    cpu: float
    causes: dict[str, float]  # What the seconds are made of, in any unit.


def predict(
    plan: Plan, config: Config, spec: Spec, env: EnvMeasurements, machine: Machine
) -> Prediction:
    device = machine.device(plan.act_device)
    alone = plan.act_threads == 1 or plan.kind == "actors"
    acting = device.acting_alone if alone else device.acting
    if device.act_backend == "torch" and device.name == "cpu":
        is_crowded = plan.kind == "central" and plan.workers >= machine.cores
        slowdown = _SHARED_CORE_SLOWDOWN if is_crowded else 1.0
        slowdown = _COLD_CACHE_SLOWDOWN if env.step > _COLD_CACHE_STEP else slowdown
        acting = Acting(slowdown * acting.fixed, slowdown * acting.each)
    collection = _collection(plan, config, spec.usual_agents, env, acting, machine)
    collecting = max(collection.seconds, 1 / (env.max_rate or math.inf))
    updating_on = partial(update_seconds, plan, config, spec, machine)
    updating = updating_on(machine.cores if plan.overlap else plan.learn_threads)
    seconds = collecting + updating
    if plan.overlap:
        seconds = _overlapped(plan, machine, collecting, collection.cpu, updating_on)
    if plan.kind == "actors" and (plan.act_backend, plan.device) == ("torch", "cpu"):
        seconds += _ACTOR_CONTENTION * min(seconds, updating)
    update_ratio, most = defaults.update_ratios(config, spec)
    if plan.overlap and most > update_ratio:  # The learner runs for as long as collection does.
        gradient_step = updating_on(plan.learn_threads) / update_ratio
        update_ratio = min(max(collecting / gradient_step, update_ratio), most)
        # Where threads outnumber the cores, both sides are slowed alike.
        threads = plan.learn_threads if plan.device == "cpu" else 1
        cpu = collection.cpu + update_ratio * gradient_step * threads
        seconds = max(seconds, cpu / machine.cores)
    total = sum(collection.causes.values())
    causes = {name: collecting * part / total for name, part in collection.causes.items()}
    causes["learning"] = seconds - collecting
    phases = {name: causes[name] for name in ("env", "reset", "inference", "learning")}
    phases["env"] += causes.get("messages", 0.0)
    is_learner_bound = plan.overlap and updating > collecting
    return Prediction(
        rate=1 / seconds,
        ceiling=max(1 / collecting, ceiling(plan.envs, config, env, machine.cores)),
        phases=phases,
        limit="learning" if is_learner_bound else max(causes, key=causes.__getitem__),
        collecting=collecting,
        updating=updating,
        busy_cores=collection.cpu / seconds,
        update_ratio=update_ratio,
    )


def _overlapped(
    plan: Plan,
    machine: Machine,
    collecting: float,
    collecting_cpu: float,
    updating_on: Callable[[int], float],
) -> float:
    """A step's time at the least update ratio. `updating_on` takes a number of threads."""
    alone, overlapping, updating = map(updating_on, (1, plan.learn_threads, machine.cores))
    if plan.device != "cpu":
        return _smooth_max(collecting, overlapping)
    work = _spread_over_cores(collecting_cpu + alone, machine)
    if plan.backend == "compiled":
        # An env in this process keeps the GIL from the learner, and loses about what is gained.
        blocked = collecting + updating if plan.kind == "inline" else collecting
        return max(_smooth_max(overlapping, work), blocked)
    if overlapping > collecting:  # It takes every core once collection waits.
        overlapping = collecting + (1 - collecting / overlapping) * updating
    return max(collecting, work, overlapping)


def ceiling(instances: int, config: Config, env: EnvMeasurements, cores: int) -> float:
    separate_rate = min(
        (1 if env.is_vector_env else instances) / env.seconds, cores / max(env.cpu_seconds, 1e-9)
    )
    native = env.native_seconds(instances) if tries_native(config) else None
    return min(max(separate_rate, 1 / native if native else 0.0), env.max_rate or math.inf)


def update_seconds(plan: Plan, config: Config, spec: Spec, machine: Machine, threads: int) -> float:
    """The time of learning, at the least update ratio. A higher ratio only fills idle time."""
    device, ratio = machine.device(plan.device), defaults.update_ratios(config, spec)[0]

    def seconds(gradient_step: float, each: float) -> float:
        # A smaller minibatch than was timed is taken to be no quicker.
        steps = ratio * max(1.0, config.minibatch / device.minibatch)
        return (
            steps * gradient_step
            + each * config.kept_rollouts  # One rollout was timed.
            + (device.weight_sync_seconds + _LOGGING) / config.rollout_steps
        )

    slowest = seconds(device.learning_alone.gradient_step, device.learning_alone.each)
    fastest = min(slowest, seconds(device.learning.gradient_step, device.learning.each))
    most = min(machine.cores, device.max_threads)
    if threads >= most:
        return fastest
    return fastest + (slowest - fastest) * (1 / threads - 1 / most) / (1 - 1 / most)  # Amdahl.


def _collection(
    plan: Plan, config: Config, agents: int, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    """A multi-agent env steps its agents together, so the time of a tick is divided among them."""
    if agents > 1:
        acting = Acting(acting.fixed, agents * acting.each)
        config = replace(config, rollout_steps=max(1, config.rollout_steps // agents))
        env = env.for_ticks_of(agents)
    if plan.kind == "inline":
        tick = _inline(plan, config, env, acting)
    else:
        tick = (_central if plan.kind == "central" else _actors)(plan, config, env, acting, machine)
    return _Collection(tick.seconds / agents, tick.cpu / agents, tick.causes)


def _inline(plan: Plan, config: Config, env: EnvMeasurements, acting: Acting) -> _Collection:
    causes = {"env": env.step, "reset": env.reset_per_step}
    cpu = env.cpu_seconds
    if (native := env.native_seconds(plan.envs)) and plan.envs > 1 and tries_native(config):
        causes, cpu = {"env": native, "reset": 0.0}, native
    causes["inference"] = acting.seconds(plan.envs) / plan.envs
    return _Collection(sum(causes.values()), cpu + causes["inference"], causes)


def _actors(
    plan: Plan, config: Config, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    instances = plan.envs / plan.workers
    fragment = max(instances, config.rollout_steps / (plan.workers * _FRAGMENTS_PER_UPDATE))
    sending = _FRAGMENT_ROUND_TRIPS * machine.round_trip / fragment + env.step_bytes / _COPY_RATE
    loading = plan.workers * machine.device("cpu").weight_sync_seconds / config.rollout_steps
    inference = acting.seconds(instances) / instances + loading
    causes = {"env": env.step, "reset": env.reset_per_step, "inference": inference}
    causes["messages"] = sending
    cpu = env.cpu_seconds + inference + 2 * sending
    seconds = max(sum(causes.values()) / plan.workers, _spread_over_cores(cpu, machine), sending)
    if not plan.overlap and plan.workers > 1:
        seconds *= _STRAGGLER_SLOWDOWN
    return _Collection(seconds, cpu, causes)


def _central(
    plan: Plan, config: Config, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    """The policy acts for whichever instances are ready, so its batch grows with the load."""
    trip, per_thread = machine.round_trip, 1 if plan.env_threads else plan.envs / plan.workers
    group = per_thread if env.step < _QUICK_STEP or env.is_vector_env else 1  # Steps in a message.
    workers_part = _WORKER_MESSAGE * trip / group
    fixed = acting.fixed + _TRAINER_ROUND * trip
    each = acting.each + _TRAINER_MESSAGE * trip / group
    threads = plan.envs / per_thread
    stepping = group * (env.seconds + workers_part)
    if config.deterministic:  # Every round waits for its slowest instance.
        slowest = env.step + (env.step_tail - env.step) * min(1.0, (threads - 1) / 10)
        seconds = per_thread * (max(slowest, env.step) + threads * env.reset_per_step)
        seconds = (seconds + trip + fixed + each * plan.envs) / plan.envs
        batch: float = plan.envs
    else:
        batch, seconds = group, math.inf
        for _ in range(12):  # The batch size and the time depend on each other.
            serving = fixed + each * batch
            load = min(1.0, serving / batch / seconds)
            queueing = load * serving / 2 if plan.envs > group else 0.0
            away = 0.0 if config.action_delay else stepping
            cycle = max(away + trip / 2 + serving + queueing, stepping * per_thread / group)
            cpu = env.cpu_seconds + workers_part + serving / batch
            seconds = max(cycle / plan.envs, _smooth_max(serving / batch, cpu / machine.cores))
            arrived = min(serving / seconds * 1.2, plan.envs / 2)
            batch = (batch + max(group, arrived)) / 2
    inference = acting.seconds(batch) / batch
    messages = workers_part + (fixed - acting.fixed) / batch + each - acting.each
    cpu = env.cpu_seconds + inference + messages
    at_once = min(threads, machine.cores * env.seconds / max(env.cpu_seconds, 1e-9))
    causes = {"env": env.step / at_once, "reset": env.reset_per_step / at_once}
    causes |= {"inference": inference, "messages": messages}
    return _Collection(max(seconds, _spread_over_cores(cpu, machine)), cpu, causes)


def _spread_over_cores(cpu_seconds: float, machine: Machine) -> float:
    return cpu_seconds / machine.cores * (_BUSY_CORES_SLOWDOWN if machine.cores > 1 else 1.0)


def _smooth_max(*seconds: float) -> float:
    return float(sum(each**_SMOOTH_MAX_POWER for each in seconds) ** (1 / _SMOOTH_MAX_POWER))
