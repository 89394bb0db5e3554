"""Start one more env instance beside a plan's own, for evaluation or for the live page."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from outpace.collect import factory
from outpace.collect.collector import RolloutSource
from outpace.collect.host import CollectorConfig
from outpace.collect.worker_host import WorkerHost
from outpace.config.plan import acting_only
from outpace.config.schema import Config, Settings
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.planner.rules import backend_on

MAX_ROLLOUT_STEPS = 32


def open_extra_env(
    config: Config, network: NetworkSpec, snapshot: Snapshot, resolved_env_args: dict[str, Any],
    index: int, evaluates: bool = False, frame_queue: str | None = None,
) -> tuple[WorkerHost, RolloutSource]:  # fmt: skip
    """It is in an actor if possible, so that training keeps the GIL. The caller closes the host."""
    kind = "central" if config.python else "actors"
    settings = Settings.of(config.all_values()).updated(
        env_args=config.env_args | resolved_env_args,
        envs=1,
        workers=1,
        deterministic=True,
        hindsight=False,
        expert=None,
    )
    host = factory.open_workers(settings, kind, first_instance=index, evaluates=evaluates)
    try:
        instances, steps = host.fixed_num_envs or 1, 2 * MAX_ROLLOUT_STEPS
        host.spawn([range(instances)])
        trajectories = instances * host.spec.agents
        setup = CollectorConfig(
            config=replace(config, rollout_steps=MAX_ROLLOUT_STEPS, deterministic=False),
            plan=acting_only(
                kind, instances, workers=1, backend=backend_on("cpu", config, network)
            ),
            network=replace(network, spec=replace(network.spec, has_expert=False)),
            snapshot=snapshot,
            capacity=rows_needed(steps, 4 * trajectories, host.spec.frame_stack, endings=steps),
            seed=0,
            frame_queue=frame_queue,
        )
        return host, host.collector(setup)
    except BaseException:
        host.close()
        raise
