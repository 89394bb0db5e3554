"""Come to a plan and to the copies that it needs: measure, choose, start them, and look again."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from time import perf_counter
from typing import Any

from outpace.collect import factory
from outpace.collect.collector import RolloutSource
from outpace.collect.env_workers import EnvWorkers
from outpace.config.plan import Plan, tries_native
from outpace.config.schema import Config, Settings
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.planner import image_size, independence, measure_env
from outpace.planner import memory as capacity
from outpace.planner.cache import Cache, Measured
from outpace.planner.choose import Decision, choose
from outpace.planner.drift import Drift
from outpace.planner.env_probe import EnvProbe
from outpace.planner.explain import about_shrinking, reasons
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.measure_devices import time_devices
from outpace.planner.measurements import UNTESTED, CrashRisk, Device, EnvMeasurements, Job, Machine
from outpace.planner.named import named_plan
from outpace.planner.predict import Prediction
from outpace.planner.verdicts import ONE_SERVER, process_each
from outpace.run.progress import Progress
from outpace.utils.format import counted
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, UsageError, printable

# Chosen afresh in every session. The sizes of rollouts follow from the number of envs.
ROLLOUT_SIZES = ("rollout_steps", "first_rollout_steps")
_PLANNED_SETTINGS = ("envs", "overlap", "mixed_precision", *ROLLOUT_SIZES)

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class PlannedRun:
    instances: EnvProbe
    job: Job
    plan: Plan
    config: Config
    prediction: Prediction | None = None
    reasons: list[str] = field(default_factory=list)
    drift: Drift | None = None
    measured_since: float | None = None  # When the planner first stepped the env.
    env: EnvMeasurements | None = None

    @property
    def host(self) -> factory.Host:
        return self.instances.host

    @property
    def allows_another_instance(self) -> bool:
        """Beside the plan's. Where it might be a second client of one server, it does not."""
        env, envs = self.env, self.plan.envs
        limits = self.config.max_copies, env and env.most_instances
        if is_instance(self.config.env) or any(
            most and envs + (self.job.fixed_count or 1) > most for most in limits
        ):
            return False
        if env is None:
            return envs > 1 or bool(self.job.settings.max_copies)
        is_vouched_for = envs > 1 or self.config.max_copies or not env.may_be_one_server
        return bool(is_vouched_for) and env.process_bytes < free_memory() / 2

    def collector(
        self, snapshot: Snapshot, *, capacity: int, seed: int, most_steps: float, frame_queue: str
    ) -> RolloutSource:
        return factory.collector_for(
            self.host, self.config, self.plan, self.job.network, snapshot,
            capacity=capacity, seed=seed, most_steps=most_steps, frame_queue=frame_queue,
        )  # fmt: skip

    def on_row(self, row: dict[str, Any], _: Progress) -> None:
        if self.drift:
            self.drift(row)

    def record(self) -> dict[str, Any]:
        """For the summary, and for the next session."""
        unset = [key for key in _PLANNED_SETTINGS if self.job.is_open(key)]
        return asdict(self.plan) | {
            **{key: getattr(self.config, key) for key in ROLLOUT_SIZES},
            "predicted_steps_per_second": self.prediction and self.prediction.rate,
            "ceiling_steps_per_second": self.prediction and self.prediction.ceiling,
            "measuring_seconds": perf_counter() - since if (since := self.measured_since) else 0.0,
            "reasons": self.reasons,
            "planned": unset if self.prediction else [],
        }


def plan_run(settings: Settings, encoder: Any, stack: ExitStack, risk: CrashRisk) -> PlannedRun:
    """The `stack` closes the copies."""
    cache = Cache(settings) if settings.plan == "auto" else None
    # Under `deterministic` every run must put its copies through the same trial.
    known = cache.read() if cache and not settings.deterministic else Measured()
    instances = EnvProbe(settings, expects_inline=known.was_inline, has_crashed=risk.has_happened)
    stack.callback(instances.close)
    job = replace(job_for(settings, encoder, instances), risk=risk)
    if cache is None:
        return _by_rule(instances, job)
    planning = Planning(instances, job, known.cpu)
    chosen, job = planning.settle().chosen, planning.job
    measured = Measured(planning.cpu, was_inline=chosen.plan.kind == "inline")
    if measured != known and not (settings.deterministic or isinstance(planning.files, Fault)):
        cache.write(measured, planning.files)
    if chosen.plan.workers > (settings.workers or math.inf):
        env = planning.env
        log.warning("%s", process_each(env.sharing, env.refusal, chosen.plan.envs))
    lines = reasons(job, planning.env, planning.machine, planning.decision, instances.why_stuck)
    if planning.shrinking_gain:
        lines.insert(1, about_shrinking(job, planning.shrinking_gain))
    plan = chosen.plan
    if isinstance(instances.host, EnvWorkers):
        instances.host.report_faults(instances.faults)
    config = replace(chosen.config, overlap=plan.overlap)
    if plan.device != "cpu":
        config = replace(config, mixed_precision=plan.mixed_precision)
    drift = Drift(chosen.prediction, when_wrong=cache.forget)
    return PlannedRun(
        instances, job, plan, config, chosen.prediction, lines, drift, planning.began, planning.env
    )


def job_for(settings: Settings, encoder: Any, instances: EnvProbe) -> Job:
    """It refuses what no plan could run, before anything large is built."""
    host = instances.host
    job = Job.of(settings, encoder, host.spec, instances.kinds, host.fixed_count, host.is_atari)
    config, sizes = job.config(), image_size.smaller_sizes(job)
    least = image_size.resized(job, sizes[0]) if sizes else job
    capacity.rollout_capacity(config, least.network, job.kinds[0], False, free_memory())
    if host.ticks_together and (config.recycle_episodes or config.recycle_memory):
        raise UsageError("A vector env's copies cannot be recycled. Give a single env instead.")
    return job


class Planning:
    def __init__(
        self,
        instances: EnvProbe,
        job: Job,
        cpu: Mapping[str, Device] | None = None,
        thorough: bool = False,
    ) -> None:
        """A `thorough` one measures for longer, and will not be followed by training."""
        self._instances, self.job, self._thorough = instances, job, thorough
        self.cpu = dict(cpu or {})  # Timings that are fit to be used again.
        self._has_tried_a_second = self._has_tested_interference = False
        self.shrinking_gain: float | None = None  # Set if the images have been shrunk.
        if small := image_size.harmless_size(instances, job):
            self.job = image_size.resized(job, small)
            instances.resize(small)
        devices, round_trip = self._devices(), measure_env.round_trip(instances)
        self.began = perf_counter()
        self.env = measure_env.env_facts(instances, self.job, thorough)
        self.files = instances.ask("sources")
        self.machine = _machine(devices, round_trip)
        gain = image_size.gain(job, self.job, self.env, self.machine) if small else 1.0
        if gain >= image_size.LEAST_GAIN:
            self.shrinking_gain = gain
        elif small:
            instances.resize(None)
            self.job = job
            self.env = replace(self.env, step_bytes=Rollout.row_bytes(job.network.spec))
            self.machine = _machine(self._devices(), round_trip)

    def settle(self, is_sound: bool = True) -> Decision:
        """Choose, and choose again while making copies teaches something, if the env is sound."""
        while True:
            self.decision = choose(self.job, self.env, self.machine)
            chosen = self.decision.chosen
            learnt = self._tried(chosen.plan, chosen.config) if is_sound else None
            if learnt is None:
                return self.decision
            self.env = learnt

    def _devices(self) -> tuple[Device, ...]:
        config, network = self.job.config(), self.job.network
        return time_devices(config, network, usable_cores(), self._thorough, self.cpu)

    def _tried(self, plan: Plan, config: Config) -> EnvMeasurements | None:
        instances, job, env = self._instances, self.job, self.env
        if plan.instances_per_process > 1 and env.sharing == UNTESTED and not job.fixed_count:
            return independence.with_sharing(instances, job, env)
        if self._thorough and plan.kind == "inline":
            return None
        is_optional = plan.workers > 1 and not {"envs", "workers"} & job.settings.set_keys
        if is_optional and not (env.scaling or self._has_tried_a_second):
            self._has_tried_a_second = True
            with instances.hurried(env.reset_tail + env.step_tail):
                if fault := instances.try_a_second(plan):
                    return self._with_fewer(1, fault)
        is_native = plan.kind == "inline" and tries_native(config) and self._may_be_native()
        if failure := instances.make(plan, is_native):
            if plan.kind == "inline" and not failure[0] and len(job.kinds) > 1:
                # Some simulators load in a worker, but not beside our libraries.
                self.job = replace(job, kinds=job.kinds[1:])
                return env
            return self._with_fewer(*failure)
        is_untested = plan.workers > 1 and not self._has_tested_interference
        if is_untested and independence.may_interfere(env):
            self._has_tested_interference = True
            if independence.need_one_instance(instances, job.settings, env):
                return replace(env, most_instances=1, refusal=ONE_SERVER)
            if config.deterministic:
                instances.start_afresh()
            instances.place(plan)  # In place of any that failed.
        if plan.workers > 1 and env.scaling is None and not config.deterministic:
            self.env = measure_env.with_scaling(instances, env, plan.workers, self.machine.cores)
            instances.place(plan)  # In place of any that failed.
            return self.env if self.env.most_rate else None
        return None

    def _may_be_native(self) -> bool:
        return self.env.native_step is not None or self.job.is_atari

    def _with_fewer(self, started: int, fault: Fault) -> EnvMeasurements:
        settings = self.job.settings
        is_asked_for = settings.envs is not None or started < (settings.workers or 0)
        if not started or fault.kind == Fault.USAGE:
            raise fault.error()
        if is_asked_for:
            raise fault.error(f"Only {counted(started, 'copy', 'copies')} would start.")
        log.warning(
            "%s",
            printable(
                f"Copy {started} of the env did not start: {fault.problem.rstrip('.')}. "
                f"Going on with {'one' if started == 1 else f'at most {started}'}."
            ),
        )
        return replace(self.env, most_instances=started, refusal=fault.problem)


def _machine(devices: tuple[Device, ...], round_trip: float) -> Machine:
    return Machine(
        cores=usable_cores(), free_bytes=free_memory(), round_trip=round_trip, devices=devices
    )


def _by_rule(instances: EnvProbe, job: Job) -> PlannedRun:
    plan, lines = named_plan(instances, job)
    instances.place(plan)
    if isinstance(instances.host, EnvWorkers):
        instances.host.report_faults(instances.faults)
    config = job.config(envs=plan.envs)
    return PlannedRun(
        instances, job, with_fast_paths(plan, config, job.network), config, None, lines
    )
