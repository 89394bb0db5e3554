"""Findings about speed. Each gain comes from planning again, as if the change had been made."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from outpace.config import defaults
from outpace.config.algorithms import AUTO
from outpace.config.plan import MAX_WAITING_INSTANCES, allowed_kinds
from outpace.planner.algorithm import MachineFor, best_algorithm
from outpace.planner.choose import Candidate, choose
from outpace.planner.explain import with_more_instances
from outpace.planner.measurements import EnvMeasurements, Learning, Machine, PlanRequest
from outpace.tools.doctor.checks import Diagnostics
from outpace.tools.report import overheads
from outpace.tools.report.findings import UNKNOWN, UPPER_BOUND, Finding
from outpace.training.banner import engine, place
from outpace.utils.format import counted, duration, rate, size
from outpace_worker.errors import UsageError
from outpace_worker.profiler.lines import is_installed, mentions_frame_rate
from outpace_worker.spec import CATEGORY

_MIN_SPEEDUP = 1.1
_PLAN_SETTINGS = ("plan", "workers", "device", "act_device", "backend", "overlap", "env_threads")
_MIN_REMAINING_SHARE = 0.02  # Sampling cannot tell a smaller share of a step from zero.
_HOT_SHARE = 0.6
_HEAVY_INFO_BYTES = 20_000
_LONG_EPISODE = 100
_SIDES = (84, 64)


@dataclass(frozen=True)
class Scenario:
    job: PlanRequest
    env: EnvMeasurements
    machine: Machine
    diagnostics: Diagnostics
    machine_for: MachineFor

    @cached_property
    def best(self) -> Candidate:
        return choose(self.job, self.env, self.machine).ranked[0]

    def with_settings(self, **changes: Any) -> Scenario:
        return replace(self, job=self.job.with_settings(**changes))

    def with_env(self, **facts: Any) -> Scenario:
        return replace(self, env=replace(self.env, **facts))

    def with_step(self, times: float, cpu_times: float | None = None) -> Scenario:
        """The case with the env's step time, and its CPU time, multiplied by these factors."""
        env, step = self.env, self.env.step * times
        cpu = env.step_cpu * (times if cpu_times is None else cpu_times)
        return self.with_env(
            step=step,
            step_cpu=cpu,
            step_tail=env.step_tail * times,
            waits=env.waits and cpu < 0.75 * step,
            native_step=env.native_step and env.native_step * times,
            native_tick=env.native_tick * times,
            max_rate=env.max_rate and env.max_rate / times,
            # The env may no longer wait, but the planner's limit on its instances must stay.
            takes_index=env.takes_index or not env.may_be_one_server,
        )


Gain = Callable[[Scenario], float]


def find_speedups(case: Scenario) -> Iterator[Finding]:
    best = case.best

    def gain(changed: Scenario) -> float:
        try:
            return changed.best.prediction.rate / best.prediction.rate
        except UsageError:  # It would not fit.
            return 1.0

    rules = _instances, _settings, _step_overheads, _delay, _resets, _repeat, _images, _learning
    for rule in rules:
        found = rule(case, best, gain)
        yield from (finding for finding in found if finding.predicted_speedup >= _MIN_SPEEDUP)
    yield from _off_policy(case, best)
    yield from _info(case)


def _instances(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    job, env, envs = case.job, case.env, best.plan.envs
    separate = replace(job, fixed_num_envs=None), replace(env, is_vector_env=False)
    more = with_more_instances(*separate, case.machine)
    if more and more.plan.envs > envs and not env.max_rate:
        wanted, speedup = more.plan.envs, more.prediction.rate / best.prediction.rate
        if job.fixed_num_envs:
            fix = "Give a function that makes one single env, and Outpace makes the instances."
        elif env.max_instances:
            fix = f"Give the env an `index` parameter to choose its port: {env.failure_reason}"
        elif env.may_be_one_server:
            fix = (
                f"If instances are independent, use --envs {wanted}. If they share one server, "
                "start a server for each, and pick it by an `index` parameter."
            )
        else:
            fix = f"Use --envs {wanted}, or leave it and max_copies unset."
    elif env.waits and envs >= MAX_WAITING_INSTANCES and not (job.fixed_num_envs or env.max_rate):
        wanted = 2 * envs
        speedup = gain(case.with_settings(envs=wanted, max_copies=None))
        fix = f"Use --envs {wanted}, if the simulator can handle that many."
    else:
        return
    yield Finding(
        "More instances of the env would run side by side",
        f"With {counted(envs, 'instance')}, collection keeps "
        f"{best.prediction.busy_cores:.1f} of {counted(case.machine.cores, 'core')} busy. "
        f"{wanted} would give about {rate(speedup * best.prediction.rate)} steps/s.",
        fix,
        speedup,
    )


def _settings(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    settings = case.job.settings
    named = [key for key in _PLAN_SETTINGS if getattr(settings, key) not in (None, "auto")]
    if named:
        freed = settings.without(*named)
        changed = replace(case, job=replace(case.job, settings=freed, kinds=allowed_kinds(freed)))
        if (speedup := gain(changed)) >= _MIN_SPEEDUP:
            plan = changed.best.plan
            yield Finding(
                "The settings rule out a faster plan",
                f"Without them it would be {plan.kind}: {place(plan)}, {engine(plan)}.",
                f"Leave {', '.join(named)} unset.",
                speedup,
            )


def _step_overheads(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    env, profile = case.env, case.diagnostics.profile
    rendering, sleeping = (profile.get(name, (0.0, "")) for name in ("rendering", "sleeping"))
    has_images = bool(case.job.network.spec.images)
    file, _, line = sleeping[1].rpartition(":")
    step = overheads.Step(
        env.step, env.step_cpu, env.step_median, env.waits, has_images, rendering, sleeping,
        sleeps_for_a_frame_rate=bool(line) and mentions_frame_rate(file, int(line)),
    )  # fmt: skip
    overheads_found = list(overheads.in_a_step(step))
    for found in overheads_found:
        left = found.left if found.is_waiting else max(found.left, _MIN_REMAINING_SHARE)
        cpu = 1.0 if found.is_waiting else min(1.0, left * env.step / max(env.step_cpu, 1e-9))
        yield found.finding(gain(case.with_step(left, cpu)))
    if not (env.waits or overheads_found):
        yield from _hot_function(case, gain)


def _hot_function(case: Scenario, gain: Gain) -> Iterator[Finding]:
    for spot in case.diagnostics.profile.get("functions", [])[:1]:
        is_a_part = spot["function"] not in ("step", "reset")
        if spot["share"] > _HOT_SHARE and is_a_part and not is_installed(spot["file"]):
            yield Finding(
                "One function takes most of the env's step",
                f"{spot['function']}() takes {spot['share']:.0%} of the env's time, mostly at "
                f"{spot['file']}:{spot['line']}.",
                "Make it cheaper, or call it less often.",
                gain(case.with_step(max(1 - spot["share"], _MIN_REMAINING_SHARE))),
                basis=UPPER_BOUND,
            )


def _delay(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    may_delay = "central" in case.job.kinds and not case.env.has_masks
    if case.env.waits and not best.config.action_delay and may_delay:
        delayed = case.with_settings(action_delay=1, envs=best.plan.envs)
        yield Finding(
            "The simulator stands idle while an action is chosen",
            f"It could give {rate(best.prediction.ceiling)} steps/s, and gives "
            f"{rate(best.prediction.rate)}.",
            "Use --set action_delay=1, if the task allows actions to arrive a step late.",
            gain(replace(delayed, job=replace(delayed.job, kinds=("central",)))),
        )


def _resets(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    env = case.env
    share = env.reset_per_step / env.seconds
    for found in overheads.in_resets(env.reset, env.step, share, env.episode_steps):
        yield found.finding(gain(case.with_env(reset=found.left * env.reset)))


def _info(case: Scenario) -> Iterator[Finding]:
    info = case.diagnostics.seen.get("info")
    if info and info["bytes"] > _HEAVY_INFO_BYTES:
        yield Finding(
            "info is heavy",
            f"It holds {size(info['bytes'])} a step, most of it in {info['largest']!r}. "
            f"A vector env pickles that, in {duration(info['seconds'])}. Outpace's training does "
            "not, but the env still has to build it.",
            "Return it only at an episode's end, or from a method that is called when needed.",
            basis=UNKNOWN,
        )


def _repeat(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    env, spec = case.env, case.job.network.spec
    is_long = (env.episode_steps or env.episode_limit or math.inf) >= _LONG_EPISODE
    # On a board or a grid, a repeated move is another move.
    has_cells = bool(case.job.network.grids) or all(f.kind == CATEGORY for f in spec.observations)
    if best.config.action_repeat == 1 and is_long and not (env.has_masks or has_cells):
        repeat = 4 if spec.images else 2
        slower = case.with_step(repeat)
        slower = slower.with_env(reset=env.reset * repeat)  # Episodes take fewer decisions.
        yield Finding(
            "The agent decides at every tick",
            f"Acting and learning take {1 - best.prediction.rate / best.prediction.ceiling:.0%} "
            "of the time. The gain is in ticks played a second.",
            f"Use --set action_repeat={repeat}, if the task needs no quicker reactions.",
            repeat * gain(slower),
        )


def _images(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    network, env = case.job.network, case.env
    height, width = max((f.stored_shape[:2] for f in network.spec.images), default=(0, 0))
    side = next((side for side in _SIDES if height * width > 1.5 * side**2), None)
    if side is None or case.job.is_atari or network.encoder is not None:
        return
    image_size = side, side
    fields = tuple(
        replace(f, resize=image_size) if f.axes else f for f in network.spec.observations
    )
    network = replace(network, spec=replace(network.spec, observations=fields))
    small = replace(case.job.with_settings(image_size=image_size), network=network)
    changed = replace(
        case,
        job=small,
        env=replace(env, step_bytes=int(env.step_bytes * side**2 / (height * width))),
        machine=case.machine_for(small),
    )
    before, after = (c.machine.device(best.plan.device).learning for c in (case, changed))
    yield Finding(
        "The images are large",
        f"At {height}x{width} a gradient step takes {duration(before.gradient_step)}, and at "
        f"{side}x{side} {duration(after.gradient_step)}.",
        f"If the task needs no fine detail, use --set image_size={side}, or better, have the "
        "simulator draw them that small.",
        gain(changed),
    )


def _learning(case: Scenario, best: Candidate, gain: Gain) -> Iterator[Finding]:
    prediction, config, machine = best.prediction, best.config, case.machine
    times = _step_times(best)
    ratio = defaults.update_ratios(config, case.job.network.spec)[0]
    if prediction.limit == "learning" and (config.epochs > 2 or config.algorithm.is_off_policy):
        key, half = (
            ("epochs", config.epochs // 2) if config.epochs > 2 else ("update_ratio", ratio / 2)
        )
        yield Finding(
            "Learning is the limit",
            f"{times} The gain is in steps/s, and less is learnt from each step.",
            f"Try --set {key}={half:g}, and compare the return after the same time.",
            gain(case.with_settings(**{key: half})),
        )
    suits_a_gpu = best.plan.backend == "torch" or bool(case.job.network.spec.images)
    if prediction.limit == "learning" and suits_a_gpu and len(machine.devices) < 2:
        cpu = machine.devices[0]
        quick = Learning(cpu.learning.gradient_step / 1000, cpu.learning.each / 1000)
        gpu = replace(cpu, name="cuda:0", learning=quick, learning_alone=quick)
        with_a_gpu = replace(machine, devices=(cpu, gpu))
        yield Finding(
            "The network learns on the CPU",
            times,
            "Train where PyTorch sees a GPU.",
            gain(replace(case.with_settings(device="auto"), machine=with_a_gpu)),
            basis=UPPER_BOUND,
        )


def _off_policy(case: Scenario, best: Candidate) -> Iterator[Finding]:
    if best.config.algorithm.is_off_policy:
        return
    choice = best_algorithm(case.job.with_network(algo=AUTO), case.env, case.machine_for)
    if choice.gain >= _MIN_SPEEDUP:  # That is a rule of thumb, so it is not shown.
        yield Finding(
            "Env steps are expensive, and an off-policy algorithm would reuse them",
            f"{_step_times(best)} {best.config.algorithm.title} then drops the step. The other "
            f"would take {rate(choice.decision.chosen.prediction.rate)} steps/s, and usually "
            "needs fewer. How many fewer depends on the task.",
            f"Leave --algo unset, and the planner chooses {choice.job.settings.algo}.",
            basis=UNKNOWN,
        )


def _step_times(best: Candidate) -> str:
    learning, collecting = best.prediction.updating, best.prediction.collecting
    return f"Learning takes {duration(learning)} per step, and collecting {duration(collecting)}."
