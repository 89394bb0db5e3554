"""Plan a run on a cluster: connect, inspect the env on a node, and start the actors."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from outpace.collect.factory import env_config_for
from outpace.collect.ray import addresses, user_code
from outpace.collect.ray.bottleneck import Bottleneck
from outpace.collect.ray.connection import Cluster, connected
from outpace.collect.ray.host import MIN_STEPS_PER_TRAJECTORY, RayHost
from outpace.collect.ray.layout import ClusterLayout
from outpace.collect.ray.transport import RayTransport
from outpace.config import defaults
from outpace.config.schema import Config, Settings
from outpace.planner import memory
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.inspection import InspectedEnv, inspect_env
from outpace.planner.measurements import PlanRequest
from outpace.planner.planned_run import ROLLOUT_SIZES, PlannedRun
from outpace.planner.ray_layout import lay_out
from outpace.planner.rules import plan_by_rule
from outpace.planner.several_policies import most_expensive
from outpace.processes import serialization
from outpace.processes.faults import LOST_ACTOR
from outpace.processes.supervisor import ask_once
from outpace.run.progress import Progress
from outpace.utils.format import counted
from outpace.utils.machine import free_memory, usable_cores
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import Fault, UsageError

_PLANNED_KEYS = ("envs", *ROLLOUT_SIZES)  # The next session's cluster may be of another size.
_ROLLOUT_MEMORY_SHARE = 0.5
_ROWS_PER_STEP = 3  # A rollout has room for an episode's end after each step, and a last fragment.


def plan_on_ray(settings: Settings, encoder: Any, stack: ExitStack) -> PlannedRun:
    """`stack` ends the actors and the connection."""
    _refuse_unsupported(settings)
    cluster, new_transport = _connect(settings, stack)
    inspected = _inspect(settings, new_transport)
    spec = most_expensive(inspected.spec)
    job = PlanRequest.of(settings, encoder, spec, ("actors",), None, inspected.is_atari)

    nodes = [cpus for cpus in cluster.node_cpus.values() if cpus]
    max_instances = int(min(_max_instances(job), inspected.env.max_instances or math.inf))
    cpus = max(1, cluster.usable_cpus)
    layout = lay_out(settings, inspected, cpus, max(nodes, default=1), max_instances)
    envs, actors = layout.shares[-1].stop, len(layout.shares)
    config = _config_for(job, envs)
    on_this_machine = replace(config, workers=actors if settings.ray == addresses.LOCAL else 1)
    plan = plan_by_rule(on_this_machine, job.network, "actors", False, usable_cores())
    plan = with_fast_paths(replace(plan, workers=actors), config, job.network)

    for_evaluation = (inspected.fixed_num_envs or 1) if config.eval_every else 0
    host = RayHost(
        new_transport(), env_config_for(job.settings), inspected.spec,
        inspected.resolved_env_args, layout, for_evaluation, job.is_unset("rollout_steps"),
    )  # fmt: skip
    stack.enter_context(closing(host))
    bottleneck = Bottleneck(host, plan.overlap, defaults.update_ratios(config, job.network.spec)[0])

    def on_metrics(row: dict[str, Any], progress: Progress) -> None:
        progress.cluster = bottleneck.update(row) or progress.cluster

    is_alone = envs == 1 and bool(inspected.env.may_be_one_server or inspected.env.max_instances)
    return PlannedRun(
        host=host,
        network=job.network,
        plan=plan,
        config=config,
        reasons=_reasons(settings, nodes, layout, is_alone),
        allows_another_instance=(
            envs + for_evaluation <= config.max_copies if config.max_copies else not is_alone
        ),
        planned_keys=tuple(key for key in _PLANNED_KEYS if key not in settings.set_keys),
        on_metrics=on_metrics,
    )


def _connect(settings: Settings, stack: ExitStack) -> tuple[Cluster, Callable[[], RayTransport]]:
    assert settings.ray is not None
    environment = addresses.own_home() if settings.ray == addresses.LOCAL else {}
    code = pickle.dumps(user_code.pack(settings, environment))
    actors = settings.workers
    local_cpus = actors or max(1, usable_cores() - 1)  # One is left for the learner.
    cluster = stack.enter_context(connected(settings.ray, local_cpus))
    cpus = cluster.usable_cpus
    actors_per_cpu = math.ceil(actors / cpus) if actors and cpus else 1
    return cluster, partial(RayTransport, cluster, 1 / actors_per_cpu, cluster.put(code))


def _inspect(settings: Settings, new_transport: Callable[[], RayTransport]) -> InspectedEnv:
    """On a node, since the trainer's machine may not have the simulator."""
    job = inspect_env, settings.without("callback")
    question = serialization.pack(job, "the env", code=settings.env)
    answer: InspectedEnv | Fault = ask_once(new_transport(), question)
    if answer == LOST_ACTOR:
        answer = ask_once(new_transport(), question)
    if isinstance(answer, Fault):
        raise answer.error()
    return answer


def _max_instances(job: PlanRequest) -> float:
    """As many as the settings allow, and as the trainer has memory for."""
    settings, network = job.settings, job.network
    row_bytes = memory.needs(job.config(), network, "actors", True).row_bytes
    steps = _ROLLOUT_MEMORY_SHARE * free_memory() / (row_bytes * _ROWS_PER_STEP)
    trajectories = steps // MIN_STEPS_PER_TRAJECTORY
    if settings.rollout_steps:
        trajectories = settings.rollout_steps // settings.algorithm.min_steps_per_env
    allowed = defaults.for_training(settings) or math.inf
    return min(trajectories // network.spec.usual_agents, allowed)


def _config_for(job: PlanRequest, envs: int) -> Config:
    config = job.config(envs=envs)
    if not job.is_unset("rollout_steps"):
        return config
    min_steps = MIN_STEPS_PER_TRAJECTORY * envs * job.network.spec.usual_agents
    sizes = {key: max(min_steps, getattr(config, key)) for key in ROLLOUT_SIZES}
    return job.config(envs=envs, **sizes)


def _reasons(
    settings: Settings, nodes: list[int], layout: ClusterLayout, is_alone: bool
) -> list[str]:
    how = "itself" if layout.actor.is_inline else "in workers of its own"
    if layout.actor.is_threaded:
        how = "in a worker, with a thread each"
    lines = [
        f"On Ray ({settings.ray}): {counted(sum(nodes), 'CPU')} on {counted(len(nodes), 'node')}. "
        f"Each actor steps its envs {how}."
    ]
    if layout.can_grow:
        lines.append("A node that joins gets actors too. --workers or --envs fixes their number.")
    elif is_alone and settings.envs is None:
        lines.append(
            "One env instance, since the env waits on something outside it and takes no index. "
            "If instances do not disturb each other, give --envs."
        )
    return lines


def _refuse_unsupported(settings: Settings) -> None:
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
