"""Come to a plan for a cluster: connect, look at the env on a node, and ask for the actors."""

from __future__ import annotations

import math
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from outpace.collect.ray import addresses
from outpace.collect.ray.actor import JobPayload, RayActorConfig
from outpace.collect.ray.actor_pool import STEPS_EACH, RayActorPool
from outpace.collect.ray.bottleneck import Bottleneck
from outpace.collect.ray.connection import connected
from outpace.collect.ray.layout import ADDS, SPLITS
from outpace.collect.ray.runtime_env import pack
from outpace.collect.ray.supervisor import RaySupervisor
from outpace.config import defaults
from outpace.config.plan import acting_only
from outpace.config.schema import Settings
from outpace.data.snapshot import Snapshot
from outpace.planner import image_size
from outpace.planner import memory as capacity
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.measurements import Job
from outpace.planner.planner import ROLLOUT_SIZES
from outpace.planner.ray_layout import lay_out
from outpace.planner.rules import plan_by_rule
from outpace.planner.scout import InspectedEnv, inspect_env
from outpace.processes import serialization
from outpace.run.progress import Progress
from outpace.utils.format import counted
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import UsageError

# Chosen afresh in every session, since the cluster may be of another size.
_PLANNED_SETTINGS = ("envs", *ROLLOUT_SIZES)
_ROLLOUT_MEMORY_SHARE = 0.5
_ROWS_A_STEP = 3  # A rollout has room for an ending after every step, and for a last piece.


class RayPlannedRun:
    """It stands where the planner's `Arrangement` does. The `stack` ends the actors."""

    def __init__(self, settings: Settings, encoder: Any, stack: ExitStack) -> None:
        _refuse_what_a_cluster_cannot_do(settings)
        assert settings.ray is not None
        self._settings, is_local = settings, settings.ray == addresses.LOCAL
        own = settings.without("callback")
        payload = JobPayload(
            pack(own),
            serialization.pack(own, "the env", code=settings.env),
            serialization.surroundings()["ids"],
            addresses.own_home() if is_local else {},
            sys.argv,
        )
        wanted, cores = settings.workers, usable_cores()
        local_cpus = wanted or max(1, cores - 1)  # One is the learner's.
        cluster = self._cluster = stack.enter_context(connected(settings.ray, local_cpus))
        nodes = [cpus for cpus in cluster.cpus_of_each_node() if cpus]
        cpus = cluster.free_cpus or sum(nodes)
        crowding = math.ceil(wanted / cpus) if wanted and cpus else 1
        self.host = RaySupervisor(cluster, 1 / crowding, cluster.share(payload))
        stack.callback(self.host.close)

        inspected: InspectedEnv = self.host.inspect(inspect_env)
        self.host.resolved_env_args = inspected.resolved_env_args
        self.job, self.reasons = _job_for(settings, encoder, inspected)
        most = min(self._most_instances(), inspected.env.most_instances or math.inf)
        node_cpus = max(nodes, default=1)
        layout = self._layout = lay_out(settings, inspected, max(cpus, 1), node_cpus, most)
        envs, actors = layout.shares[-1].stop, len(layout.shares)
        config = self.job.config(envs=envs)
        if settings.rollout_steps is None:
            least = STEPS_EACH * envs * inspected.spec.usual_agents
            sizes = {"rollout_steps": max(least, config.rollout_steps)}
            sizes["first_rollout_steps"] = max(least, config.first_rollout_steps)
            config = self.job.config(envs=envs, **sizes)
        self.config = config
        here = replace(config, workers=actors if is_local else 1)
        plan = plan_by_rule(here, self.job.network, "actors", False, cores)
        self.plan = with_fast_paths(replace(plan, workers=actors), config, self.job.network)
        self._for_evaluation = (inspected.fixed_count or 1) if config.eval_every else 0
        self._may_be_one_server = envs == 1 and bool(
            inspected.env.may_be_one_server or inspected.env.most_instances
        )
        self.reasons = self._about(nodes) + self.reasons
        self.host.staff(layout, self._for_evaluation, config.step_timeout)

    @property
    def allows_another_instance(self) -> bool:
        most = self.config.max_copies
        if most is None:
            return not self._may_be_one_server
        return self.plan.envs + self._for_evaluation <= most

    def collector(
        self, snapshot: Snapshot, *, capacity: int, seed: int, most_steps: float, frame_queue: str
    ) -> RayActorPool:
        config = replace(
            self.config, env=None, env_args={}, encoder=None, callback=None, native_vector=False
        )
        network, layout, backend = self.job.network, self._layout, self.plan.act_backend

        def duty(instances: range) -> RayActorConfig:
            workers = layout.workers_for(len(instances))
            kind = "central" if workers else "inline"
            env_threads = layout.is_threaded and len(instances) > 1
            plan = acting_only(kind, len(instances), workers, backend, env_threads)
            return RayActorConfig(
                instances.start, plan, config, replace(network, encoder=None),
                self.host.resolved_env_args, config.rollout_steps,
                max(self.plan.envs, instances.stop), seed, frame_queue,
            )  # fmt: skip

        fleet = RayActorPool(
            self._cluster, self.host, network, duty, capacity=capacity, overlap=self.plan.overlap,
            most_steps=most_steps, grows=self._settings.rollout_steps is None,
        )  # fmt: skip
        fleet.load(snapshot)
        least_ratio = defaults.update_ratios(config, network.spec)[0]
        self._bottleneck = Bottleneck(self.host, fleet.tally, self.plan.overlap, least_ratio)
        return fleet

    def on_row(self, row: dict[str, Any], progress: Progress) -> None:
        self._bottleneck.see(row)
        progress.cluster = self._bottleneck.figures

    def record(self) -> dict[str, Any]:
        """For the summary, and for the next session."""
        unset = [key for key in _PLANNED_SETTINGS if key not in self._settings.set_keys]
        return asdict(self.plan) | {
            **{key: getattr(self.config, key) for key in _PLANNED_SETTINGS},
            "predicted_steps_per_second": None,
            "ceiling_steps_per_second": None,
            "measuring_seconds": 0.0,
            "reasons": self.reasons,
            "planned": unset,
        }

    def _most_instances(self) -> float:
        """That the settings allow, and that the trainer has memory for."""
        settings, network = self._settings, self.job.network
        row_bytes = capacity.needs(self.job.config(), network, "actors", True).row_bytes
        steps = _ROLLOUT_MEMORY_SHARE * free_memory() / (row_bytes * _ROWS_A_STEP)
        trajectories = steps // STEPS_EACH
        if settings.rollout_steps:
            trajectories = settings.rollout_steps // defaults.LEAST_STEPS_EACH[settings.algo]
        return min(
            trajectories // network.spec.usual_agents, defaults.for_training(settings) or math.inf
        )

    def _about(self, nodes: list[int]) -> list[str]:
        layout, address = self._layout, self._settings.ray
        how = "itself" if layout.is_inline else "in workers of its own"
        how = "in a worker, with a thread each" if layout.is_threaded else how
        lines = [
            f"On Ray ({address}): {counted(sum(nodes), 'CPU')} on {counted(len(nodes), 'node')}. "
            f"Each actor steps its copies {how}."
        ]
        if layout.growth in (ADDS, SPLITS):
            lines.append("A CPU that comes free gets an actor too. --workers fixes their number.")
        elif self._may_be_one_server and self._settings.envs is None:
            lines.append(
                "One copy, since the env waits on something outside it and takes no index. "
                "If copies do not disturb each other, give --envs."
            )
        return lines


def _job_for(settings: Settings, encoder: Any, inspected: InspectedEnv) -> tuple[Job, list[str]]:
    job = Job.of(settings, encoder, inspected.spec, ("actors",), None, inspected.is_atari)
    if not (small := image_size.smaller_sizes(job) and inspected.image_size):
        return job, []
    return image_size.resized(job, small), [
        f"Images are shrunk to {small[0]}x{small[1]} before they cross the network. "
        "To keep them whole, use --set image_size=none."
    ]


def _refuse_what_a_cluster_cannot_do(settings: Settings) -> None:
    if settings.deterministic:
        raise UsageError(
            "On a cluster, rollouts come in whatever order they are ready, so a run cannot be "
            "deterministic. Leave out --deterministic or --ray."
        )
    if settings.plan not in ("auto", "actors") or settings.workers == 0:
        raise UsageError("--ray runs the actors plan. Leave --plan and --workers unset.")
    if is_instance(settings.env):
        raise UsageError(
            "An env that is already made cannot move to a cluster. Give a function that makes it."
        )
