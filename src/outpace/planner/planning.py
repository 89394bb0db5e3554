"""`plan=auto`: measure the env and the machine, choose a plan, try it, and choose again."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter

from outpace.config.plan import Plan, tries_native
from outpace.config.schema import Config
from outpace.planner import independence, measure_env
from outpace.planner.algorithm import choose_algorithm
from outpace.planner.cache import network_key
from outpace.planner.choose import Decision
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measure_devices import time_devices
from outpace.planner.measurements import Device, EnvMeasurements, Machine, PlanRequest
from outpace.utils.format import counted
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.errors import Fault, printable

log = logging.getLogger("outpace")


class AutoPlanner:
    def __init__(
        self,
        probe: EnvProbe,
        job: PlanRequest,
        cpu: Mapping[str, Device] | None = None,
        thorough: bool = False,
    ) -> None:
        """`thorough` is for the doctor, which measures for longer and does not train."""
        self._probe, self.job, self._thorough = probe, job, thorough
        self.cpu = dict(cpu or {})  # The CPU timings that are good enough to cache.
        self.algorithm_reason = ""
        self._has_tried_second_instance = False
        self._devices: dict[str, tuple[Device, ...]] = {}  # By the network that was timed.
        round_trip, devices = measure_env.round_trip(probe), self._timed_devices(self.job)
        self.machine = Machine(
            cores=usable_cores(), free_bytes=free_memory(), round_trip=round_trip, devices=devices
        )
        self.began = perf_counter()
        self.env = measure_env.measure(probe, self.job, thorough)
        # A simulator may load its world only at its first reset.
        self.machine = replace(self.machine, free_bytes=free_memory())
        self.source_files = probe.ask("sources")

    def choose_and_verify(self, tries_plan: bool = True) -> Decision:
        """Choose a plan and start it. Choose again if that changes the measurements.

        Afterwards, `job` and `machine` are those of the chosen algorithm and network.
        """
        while True:
            choice = choose_algorithm(self.job, self.env, self.machine_for)
            chosen = choice.decision.chosen
            new_measurements = self._try(chosen.plan, chosen.config) if tries_plan else None
            if new_measurements is None:
                self.job, self.machine = choice.job, choice.machine
                self.algorithm_reason = choice.reason
                return choice.decision
            self.env = new_measurements

    def machine_for(self, job: PlanRequest) -> Machine:
        return replace(self.machine, devices=self._timed_devices(job))

    def _timed_devices(self, job: PlanRequest) -> tuple[Device, ...]:
        key = network_key(job.network)
        if key not in self._devices:
            arguments = job.config(), job.network, usable_cores(), self._thorough, self.cpu
            self._devices[key] = time_devices(*arguments)
        return self._devices[key]

    def _try(self, plan: Plan, config: Config) -> EnvMeasurements | None:
        """Make the plan's env instances. Returns new measurements if they may change the plan."""
        probe, job, env = self._probe, self.job, self.env
        if new_measurements := independence.check_sharing(probe, job, env, plan):
            return new_measurements
        if self._thorough and plan.kind == "inline":
            return None
        if new_measurements := self._make_instances(plan, config):
            return new_measurements
        if new_measurements := independence.check_interference(probe, job, env, plan):
            return new_measurements
        if plan.workers > 1 and env.scaling is None and not config.deterministic:
            self.env = measure_env.with_scaling(probe, env, plan.workers, self.machine.cores)
            probe.place(plan)  # Replaces any worker that failed.
            if self.env.max_rate:
                return self.env
        return None

    def _make_instances(self, plan: Plan, config: Config) -> EnvMeasurements | None:
        probe, job, env = self._probe, self.job, self.env
        may_use_one = plan.workers > 1 and not {"envs", "workers"} & job.settings.set_keys
        if may_use_one and not (env.scaling or self._has_tried_second_instance):
            self._has_tried_second_instance = True
            with probe.short_timeout(env):
                if fault := probe.try_second_instance(plan):
                    return self._with_fewer_instances(1, fault)
        has_native = env.native_step is not None or job.is_atari
        failure = probe.make(plan, plan.kind == "inline" and tries_native(config) and has_native)
        if failure is None:
            return None
        started, fault = failure
        if plan.kind == "inline" and not started and len(job.kinds) > 1:
            # Some simulators load in a worker, but not beside the trainer's libraries.
            self.job = replace(job, kinds=job.kinds[1:])
            return env
        return self._with_fewer_instances(started, fault)

    def _with_fewer_instances(self, started: int, fault: Fault) -> EnvMeasurements:
        settings = self.job.settings
        if not started or fault.kind == Fault.USAGE:
            raise fault.error()
        if settings.envs is not None or started < (settings.workers or 0):
            raise fault.error(f"Only {counted(started, 'instance')} would start.")
        log.warning(
            "Env instance %d did not start: %s. Going on with %s.",
            started,
            printable(fault.problem.rstrip(".")),
            "one" if started == 1 else f"at most {started}",
        )
        return replace(self.env, max_instances=started, failure_reason=fault.problem)
