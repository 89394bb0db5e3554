"""What the planner and a session need from wherever the envs run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

from outpace.algorithms import factory
from outpace.collect.acting import training_policy
from outpace.collect.collector import RolloutSource
from outpace.collect.pool import Pool
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec, Policy
from outpace.processes.faults import FaultLog
from outpace.processes.process_usage import ProcessUsage
from outpace.utils.threads import Cores
from outpace_worker.spec import Spec


@dataclass(frozen=True, kw_only=True)
class CollectorConfig:
    config: Config
    plan: Plan
    network: NetworkSpec
    snapshot: Snapshot  # The first weights.
    capacity: int  # The rows in a rollout.
    seed: int
    max_steps: float = math.inf  # Actors are not asked for more.
    frame_queue: str | None = None  # The folder through which a viewer gets frames.

    def make_policy(self) -> Policy:
        """A policy that acts in this process."""
        plan, network = self.plan, self.network
        trajectories = plan.envs * network.spec.agents
        cores = Cores(plan.act_threads, plan.act_threads, is_tuned=not self.config.deterministic)
        policy = training_policy(
            network, plan.act_backend, plan.act_device, trajectories, self.seed, plan.cuda_graphs,
            cores,
        )  # fmt: skip
        factory.warm_up_policy(policy, self.snapshot)
        return policy


class Host(Protocol):
    """Owns a run's env instances: in this process, in local workers, or on a Ray cluster."""

    spec: Spec
    resolved_env_args: dict[str, Any]  # What the first instance found out, for the others.
    faults: FaultLog

    @property
    def is_native(self) -> bool:
        """Whether the instances are in the Gymnasium id's own vector env."""

    def collector(self, setup: CollectorConfig) -> RolloutSource: ...

    def report_last_faults(self) -> None: ...

    def close(self) -> None: ...


class LocalHost(Host, Protocol):
    """A host on this machine. It starts with one env instance, which the planner can probe."""

    fixed_num_envs: int | None
    steps_as_batch: bool
    is_atari: bool

    def ask_first(self, *question: Any) -> Any:
        """Call a method of the first instance's `Probe`. In a worker, a failure is a Fault."""

    def process_usage(self) -> ProcessUsage:
        """Measure the process that has the first instance."""

    def place(self, envs: int, workers: int, threaded: bool = False) -> None:
        """Start the workers for a plan, if this host has workers."""

    def evaluation_pool(self, instances: int, frame_queue: str | None) -> Pool:
        """A pool whose instances step in lock-step."""
