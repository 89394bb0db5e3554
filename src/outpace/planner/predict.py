"""How fast a plan would train. Every time here is in seconds for one step of the run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from outpace.config import defaults
from outpace.config.plan import Plan, tries_native
from outpace.config.schema import Config
from outpace.planner.measurements import Acting, Device, EnvMeasurements, Machine
from outpace_worker.spec import Spec

# What a step under `central` costs beyond the env and the policy, in round trips to a worker.
_TRAINERS_ROUND, _TRAINERS_MESSAGE, _WORKERS_MESSAGE = 0.7, 0.5, 1.0
_QUICK_STEP = 200e-6  # A worker reports quicker steps together.
_FRAGMENTS_AN_UPDATE = 4  # From each actor,
_FRAGMENT = 6.0  # at this many round trips to ship one and as many to join it.
_COPY_RATE = 2e9  # Bytes a second, through a pickle and a socket.
_LOGGING = 4e-4  # For each update.
_COMPILED_THREADS = 2
_COOLING_STEP, _COLD = 5e-3, 2.0  # After so long a step, acting finds the caches cold.
_JOSTLED = 1.5  # And so it does if workers run on its core between its calls.
_CROWDING = 1.15  # Cores that are all busy share caches and memory.
_ACTORS_CROWDING = 0.3  # What a PyTorch learner loses to actors that run its network beside it.
_WAITING_FOR_THE_SLOWEST = 1.15
_SHARPNESS = 6  # Limits that are nearly equal get in each other's way.


@dataclass(frozen=True)
class Prediction:
    rate: float
    ceiling: float  # With no agent at all, on the same cores and copies.
    phases: dict[str, float]  # As a run logs them. They add up to 1 / rate.
    limit: str  # "env", "reset", "inference", "messages" or "learning".
    collecting: float  # If learning were free.
    updating: float  # With every core.
    busy_cores: float  # By collection, at this rate.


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
        cold = _COLD if env.step > _COOLING_STEP else _JOSTLED if is_crowded else 1.0
        acting = Acting(cold * acting.fixed, cold * acting.each)
    collection = _collection(plan, config, spec.usual_agents, env, acting, machine)
    collecting = max(collection.seconds, 1 / (env.most_rate or math.inf))
    updating = update_seconds(plan, config, spec, machine, machine.cores)
    seconds = collecting + updating
    if plan.overlap:
        seconds = _overlapped(plan, config, spec, machine, collecting, collection.cpu)
    if plan.kind == "actors" and (plan.act_backend, plan.device) == ("torch", "cpu"):
        seconds += _ACTORS_CROWDING * min(seconds, updating)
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
    )


def _overlapped(
    plan: Plan,
    config: Config,
    spec: Spec,
    machine: Machine,
    collecting: float,
    collecting_cpu: float,
) -> float:
    alone, beside, updating = (
        update_seconds(plan, config, spec, machine, threads)
        for threads in (1, plan.learn_threads, machine.cores)
    )
    if plan.device != "cpu":
        return _slowest(collecting, beside)
    work = _shared(collecting_cpu + alone, machine)
    if plan.backend == "compiled":
        # An env in this process keeps the GIL from the learner, and loses about what is gained.
        held_up = collecting + updating * (plan.kind == "inline")
        return max(_slowest(beside, work), held_up)
    if beside > collecting:  # It takes every core once collection waits.
        beside = collecting + (1 - collecting / beside) * updating
    return max(collecting, work, beside)


def ceiling(instances: int, config: Config, env: EnvMeasurements, cores: int) -> float:
    singly = min(
        (1 if env.is_one_env else instances) / env.seconds, cores / max(env.cpu_seconds, 1e-9)
    )
    native = env.native_seconds(instances) if tries_native(config) else None
    return min(max(singly, 1 / native if native else 0.0), env.most_rate or math.inf)


def update_seconds(plan: Plan, config: Config, spec: Spec, machine: Machine, threads: int) -> float:
    """Off policy, at the least update ratio: any more is only taken where it is free."""
    device, ratio = machine.device(plan.device), defaults.update_ratios(config, spec)[0]

    def seconds(gradient_step: float, each: float) -> float:
        # A smaller minibatch than was timed is taken to be no quicker.
        steps = ratio * max(1.0, config.minibatch / device.minibatch)
        return (
            steps * gradient_step + each + (device.handing_over + _LOGGING) / config.rollout_steps
        )

    slowest = seconds(device.learning_alone.gradient_step, device.learning_alone.each)
    fastest = seconds(device.learning.gradient_step, device.learning.each)
    most = _most_threads(device, machine.cores)
    if threads >= most:
        return fastest
    return fastest + (slowest - fastest) * (1 / threads - 1 / most) / (1 - 1 / most)  # Amdahl.


def _most_threads(device: Device, cores: int) -> int:
    return min(cores, _COMPILED_THREADS) if device.backend == "compiled" else cores


def _collection(
    plan: Plan, config: Config, agents: int, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    """A scene's agents step together, so it is worked out for a tick and then shared among them."""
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
    causes = {"env": env.step, "reset": env.reset_a_step}
    cpu = env.cpu_seconds
    if (native := env.native_seconds(plan.envs)) and plan.envs > 1 and tries_native(config):
        causes, cpu = {"env": native, "reset": 0.0}, native
    causes["inference"] = acting.seconds(plan.envs) / plan.envs
    return _Collection(sum(causes.values()), cpu + causes["inference"], causes)


def _actors(
    plan: Plan, config: Config, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    instances = plan.envs / plan.workers
    fragment = max(instances, config.rollout_steps / (plan.workers * _FRAGMENTS_AN_UPDATE))
    shipping = _FRAGMENT * machine.round_trip / fragment + env.step_bytes / _COPY_RATE
    inference = acting.seconds(instances) / instances
    causes = {"env": env.step, "reset": env.reset_a_step, "inference": inference}
    causes["messages"] = shipping
    cpu = env.cpu_seconds + inference + 2 * shipping
    seconds = max(sum(causes.values()) / plan.workers, _shared(cpu, machine), shipping)
    if not plan.overlap and plan.workers > 1:
        seconds *= _WAITING_FOR_THE_SLOWEST
    return _Collection(seconds, cpu, causes)


def _central(
    plan: Plan, config: Config, env: EnvMeasurements, acting: Acting, machine: Machine
) -> _Collection:
    """The policy serves whichever copies are ready, so its batch grows with the load."""
    trip, in_turn = machine.round_trip, 1 if plan.env_threads else plan.envs / plan.workers
    group = in_turn if env.step < _QUICK_STEP or env.is_one_env else 1  # Steps in one message.
    workers_part = _WORKERS_MESSAGE * trip / group
    fixed, each = (
        acting.fixed + _TRAINERS_ROUND * trip,
        acting.each + _TRAINERS_MESSAGE * trip / group,
    )
    lanes = plan.envs / in_turn
    stepping = group * (env.seconds + workers_part)
    if config.deterministic:  # Every round waits for its slowest copy.
        slowest = env.step + (env.step_tail - env.step) * min(1.0, (lanes - 1) / 10)
        seconds = in_turn * (max(slowest, env.step) + plan.envs / in_turn * env.reset_a_step)
        seconds = (seconds + trip + fixed + each * plan.envs) / plan.envs
        batch: float = plan.envs
    else:
        batch, seconds = group, math.inf
        for _ in range(12):
            serving = fixed + each * batch
            queueing = min(1.0, serving / batch / seconds) * serving / 2 * (plan.envs > group)
            away = 0.0 if config.action_delay else stepping
            cycle = max(away + trip / 2 + serving + queueing, stepping * in_turn / group)
            cpu = env.cpu_seconds + workers_part + serving / batch
            seconds = max(cycle / plan.envs, _slowest(serving / batch, cpu / machine.cores))
            arrived = min(serving / seconds * 1.2, plan.envs / 2)
            batch = (batch + max(group, arrived)) / 2
    inference = acting.seconds(batch) / batch
    messages = workers_part + (fixed - acting.fixed) / batch + each - acting.each
    cpu = env.cpu_seconds + inference + messages
    at_once = min(lanes, machine.cores * env.seconds / max(env.cpu_seconds, 1e-9))
    causes = {"env": env.step / at_once, "reset": env.reset_a_step / at_once}
    causes |= {"inference": inference, "messages": messages}
    return _Collection(max(seconds, _shared(cpu, machine)), cpu, causes)


def _shared(cpu_seconds: float, machine: Machine) -> float:
    return cpu_seconds / machine.cores * (_CROWDING if machine.cores > 1 else 1.0)


def _slowest(*seconds: float) -> float:
    return float(sum(each**_SHARPNESS for each in seconds) ** (1 / _SHARPNESS))
