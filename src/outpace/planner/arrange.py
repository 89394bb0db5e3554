"""Come to a plan and to the copies that it needs: measure, choose, start them, and look again."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from time import perf_counter
from typing import Any

from outpace import capacity, hosting
from outpace.collect import Source
from outpace.config.schema import Config
from outpace.machine import free_memory, usable_cores
from outpace.plan import Plan, plan_by_rule, tries_native
from outpace.planner import shrink, survey
from outpace.planner.cache import Cache, Measured, digest
from outpace.planner.choose import Decision, choose, wants_threads
from outpace.planner.copies import Copies
from outpace.planner.devices import time_devices
from outpace.planner.drift import Drift
from outpace.planner.explain import about_shrinking, reasons
from outpace.planner.facts import SHARED, UNTESTED, Device, EnvFacts, Job, Machine
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.predict import Prediction
from outpace.policies.contract import Snapshot
from outpace.rollout import Rollout
from outpace.run.progress import Progress
from outpace.words import counted
from outpace.workers.crew import Crew
from outpace_worker.errors import Fault, UsageError, printable
from outpace_worker.source import is_instance

# Chosen afresh in every sitting. The sizes of rollouts follow from the number of envs.
ROLLOUT_SIZES = ("rollout_steps", "first_rollout_steps")
_PLANNED_SETTINGS = ("envs", "overlap", "mixed_precision", *ROLLOUT_SIZES)

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class Arrangement:
    copies: Copies
    job: Job
    plan: Plan
    config: Config
    prediction: Prediction | None = None
    reasons: list[str] = field(default_factory=list)
    drift: Drift | None = None
    measured_since: float | None = None  # When the planner first stepped the env.
    env: EnvFacts | None = None

    @property
    def host(self) -> hosting.Host:
        return self.copies.host

    @property
    def allows_another_copy(self) -> bool:
        """Beside the plan's. Where it might be a second client of one server, it does not."""
        env, envs = self.env, self.plan.envs
        limits = self.config.max_copies, env and env.most_copies
        if is_instance(self.config.env) or any(
            most and envs + (self.job.fixed_count or 1) > most for most in limits
        ):
            return False
        if env is None:
            return envs > 1 or bool(self.job.given.get("max_copies"))
        is_vouched_for = envs > 1 or self.config.max_copies or not env.may_be_one_server
        return bool(is_vouched_for) and env.process_bytes < free_memory() / 2

    def collector(
        self, snapshot: Snapshot, *, capacity: int, seed: int, most_steps: float, spool: str
    ) -> Source:
        return hosting.collector_for(
            self.host, self.config, self.plan, self.job.network, snapshot,
            capacity=capacity, seed=seed, most_steps=most_steps, spool=spool,
        )  # fmt: skip

    def on_row(self, row: dict[str, Any], _: Progress) -> None:
        if self.drift:
            self.drift(row)

    def record(self) -> dict[str, Any]:
        """For the summary, and for the next sitting."""
        unset = [key for key in _PLANNED_SETTINGS if self.job.given.get(key) is None]
        return asdict(self.plan) | {
            **{key: getattr(self.config, key) for key in ROLLOUT_SIZES},
            "predicted_steps_per_second": self.prediction and self.prediction.rate,
            "ceiling_steps_per_second": self.prediction and self.prediction.ceiling,
            "measuring_seconds": perf_counter() - since if (since := self.measured_since) else 0.0,
            "reasons": self.reasons,
            "planned": unset if self.prediction else [],
        }


def arrange(
    given: Mapping[str, Any], encoder: Any, stack: ExitStack, inline_weight: float = 1.0
) -> Arrangement:
    """The `stack` closes the copies."""
    cache = Cache(given) if given.get("plan", "auto") == "auto" else None
    # Under `deterministic` every run must put its copies through the same trial.
    known = cache.read() if cache and not given.get("deterministic") else None
    copies = Copies(given, expects_inline=bool(known and known.was_inline))
    stack.callback(copies.close)
    job = replace(job_for(given, encoder, copies), inline_weight=inline_weight)
    if cache is None:
        return _by_rule(copies, job)
    planning = Planning(copies, job, known)
    chosen, job = planning.settle().chosen, planning.job
    if not planning.is_remembered and not given.get("deterministic"):
        planning.remember(cache)
    lines = reasons(job, planning.env, planning.machine, planning.decision, copies.why_stuck)
    if planning.shrinking_gain:
        lines.insert(1, about_shrinking(job, planning.shrinking_gain))
    plan = chosen.plan
    if isinstance(copies.host, Crew):
        copies.host.own_up_to(copies.faults)
    if planning.is_remembered:  # What matched on the device then is checked again now.
        plan = with_fast_paths(plan, chosen.config, job.network)
        lines[0] = lines[0].replace("Measured", "Measured earlier", 1)
    config = replace(chosen.config, overlap=plan.overlap)
    if plan.device != "cpu":
        config = replace(config, mixed_precision=plan.mixed_precision)
    drift = Drift(chosen.prediction, when_wrong=cache.forget)
    return Arrangement(
        copies, job, plan, config, chosen.prediction, lines, drift, planning.began, planning.env
    )


def job_for(given: Mapping[str, Any], encoder: Any, copies: Copies) -> Job:
    """It refuses what no plan could run, before anything large is built."""
    host = copies.host
    job = Job.of(given, encoder, host.spec, copies.kinds, host.fixed_count, host.is_atari)
    config, small = job.config(), shrink.smaller_size(job)
    least = shrink.resized(job, small) if small else job
    capacity.rollout_capacity(config, least.network, job.kinds[0], False, free_memory())
    if host.ticks_together and (config.recycle_episodes or config.recycle_memory):
        raise UsageError("A vector env's copies cannot be recycled. Give a single env instead.")
    return job


class Planning:
    def __init__(
        self, copies: Copies, job: Job, known: Measured | None = None, thorough: bool = False
    ) -> None:
        """A `thorough` one measures for longer, and will not be followed by training."""
        self._copies, self.job, self._thorough = copies, job, thorough
        self._spec = digest(job.network.spec)
        self.began: float | None = None
        self._has_tried_a_second = False
        self.shrinking_gain: float | None = None  # Set if the images have been shrunk.
        self.is_remembered = known is not None and known.spec == self._spec
        small = shrink.smaller_size(job)
        if small and not (known and self.is_remembered and known.shrinking_gain is None):
            self.job = shrink.resized(job, small)
            copies.resize(small)
        if known and self.is_remembered:
            self.env, self.machine = known.env, _machine(known.devices, known.round_trip)
            self.shrinking_gain = known.shrinking_gain if small else None
            return
        devices, round_trip = self._devices(), survey.round_trip(copies)
        self.began = perf_counter()
        self.env = survey.env_facts(copies, self.job, thorough)
        self._sources = copies.ask("sources")
        self.machine = _machine(devices, round_trip)
        gain = shrink.gain(job, self.job, self.env, self.machine) if small else 1.0
        if gain >= shrink.LEAST_GAIN:
            self.shrinking_gain = gain
        elif small:
            copies.resize(None)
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

    def remember(self, cache: Cache) -> None:
        # A port that is taken or a crash today says little about tomorrow.
        if not (self.env.most_copies or self.env.has_crashed or isinstance(self._sources, Fault)):
            was_inline = self.decision.chosen.plan.kind == "inline"
            machine = self.machine
            measured = Measured(
                self.env,
                machine.devices,
                machine.round_trip,
                self._spec,
                was_inline,
                self.shrinking_gain,
            )
            cache.write(measured, self._sources)

    def _devices(self) -> tuple[Device, ...]:
        return time_devices(self.job.config(), self.job.network, usable_cores(), self._thorough)

    def _tried(self, plan: Plan, config: Config) -> EnvFacts | None:
        copies, job, env = self._copies, self.job, self.env
        if plan.copies_a_process > 1 and env.sharing == UNTESTED and not job.fixed_count:
            env = survey.with_sharing(copies, job, env)
            if env.sharing == SHARED and config.workers:
                log.warning(
                    "Copies of this env share state inside a process, so they will disturb each "
                    "other. Leave --workers unset, or make it equal to --envs."
                )
            return env
        if self._thorough and plan.kind == "inline":
            return None
        is_optional = plan.workers > 1 and not {"envs", "workers"} & job.given.keys()
        if is_optional and not (env.scaling or self._has_tried_a_second):
            self._has_tried_a_second = True
            with copies.hurried(env.reset_tail + env.step_tail):
                if fault := copies.try_a_second(plan):
                    return self._with_fewer(1, fault)
        is_native = plan.kind == "inline" and tries_native(config) and self._may_be_native()
        if failure := copies.make(plan, is_native):
            if plan.kind == "inline" and not failure[0] and len(job.kinds) > 1:
                # Some simulators load in a worker, but not beside our libraries.
                self.job = replace(job, kinds=job.kinds[1:])
                return env
            return self._with_fewer(*failure)
        is_new = not self.is_remembered and env.scaling is None and not config.deterministic
        if plan.workers > 1 and is_new:
            self.env = survey.with_scaling(copies, env, plan.workers, self.machine.cores)
            copies.place(plan)  # In place of any that failed.
            return self.env if self.env.most_rate else None
        return None

    def _may_be_native(self) -> bool:
        return self.env.native_step is not None or self.job.is_atari

    def _with_fewer(self, started: int, fault: Fault) -> EnvFacts:
        given = self.job.given
        is_asked_for = "envs" in given or started < (given.get("workers") or 0)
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
        return replace(self.env, most_copies=started, refusal=fault.problem)


def _machine(devices: tuple[Device, ...], round_trip: float) -> Machine:
    return Machine(
        cores=usable_cores(), free_bytes=free_memory(), round_trip=round_trip, devices=devices
    )


def _by_rule(copies: Copies, job: Job) -> Arrangement:
    config, (kind,) = job.config(), job.kinds
    plan = plan_by_rule(config, job.network, kind, job.fixed_count is not None, usable_cores())
    can_thread = kind == "central" and plan.envs > plan.workers and not job.fixed_count
    if can_thread and not config.deterministic:
        threaded = config.env_threads
        if threaded is None:
            timings = copies.ask("play", 0.0, 2, 2)
            threaded = not isinstance(timings, Fault) and wants_threads(EnvFacts(**timings))
        plan = replace(plan, env_threads=threaded)
    copies.place(plan)
    return Arrangement(copies, job, with_fast_paths(plan, config, job.network), config)
