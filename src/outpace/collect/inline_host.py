"""The host of the `inline` plan: the env instances are in the trainer's own process."""

from __future__ import annotations

from functools import partial
from typing import Any

from outpace.collect.collector import Collector
from outpace.collect.host import CollectorConfig
from outpace.collect.inline_pool import RestartingPool
from outpace.collect.pool import InlinePool
from outpace.config.plan import tries_native
from outpace.processes.faults import FaultLog
from outpace.processes.process_usage import ProcessUsage
from outpace_worker.checks.probe import Probe
from outpace_worker.ipc.serve import EnvConfig


class InlineHost:
    def __init__(self, env_config: EnvConfig) -> None:
        self._usage = ProcessUsage()  # Before the env, so that it counts what the env adds.
        envs = self._env_factory = env_config.launch()
        self.spec = envs.spec
        self.fixed_num_envs = envs.fixed_num_envs
        self.steps_as_batch = envs.steps_as_batch
        self.is_atari = envs.is_atari
        self.resolved_env_args = envs.resolved_env_args
        self.faults = FaultLog()
        self._probe = Probe(envs, lambda _: None)
        self._pool: RestartingPool | None = None

    @property
    def is_native(self) -> bool:
        return self._env_factory.is_native

    def ask_first(self, *question: Any) -> Any:
        return self._probe.answer(*question)

    def process_usage(self) -> ProcessUsage:
        return self._usage

    def place(self, envs: int, workers: int, threaded: bool = False) -> None:
        pass

    def collector(self, setup: CollectorConfig) -> Collector:
        policy = setup.make_policy()
        start = partial(
            self._env_factory.start,
            setup.plan.envs,
            tries_native(setup.config),
            frame_queue=setup.frame_queue,
        )
        self._pool = RestartingPool(self._env_factory, start, self.faults)
        return Collector(self._pool, policy, setup.capacity, setup.plan.overlap)

    def evaluation_pool(self, instances: int, frame_queue: str | None) -> InlinePool:
        return InlinePool(self._env_factory.start(instances, False, frame_queue=frame_queue))

    def report_last_faults(self) -> None:
        if self._pool:
            self._pool.report_last_fault()

    def close(self) -> None:
        self._env_factory.close()
