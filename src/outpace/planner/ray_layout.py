"""Choose how many actors a cluster gets, and how each runs its envs. It starts nothing."""

from __future__ import annotations

import math

from outpace.collect.ray.layout import ActorLayout, ClusterLayout
from outpace.config import defaults
from outpace.config.plan import MAX_WAITING_INSTANCES, NEED_WORKERS, check_workers
from outpace.config.schema import Settings
from outpace.planner.inspection import InspectedEnv
from outpace.planner.measurements import EnvMeasurements
from outpace.processes.group import split_evenly
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.errors import UsageError

_CHEAP_STEP = 1e-3  # Seconds. Below it, a message to a worker would cost a tenth of the step.
_MEMORY_SHARE = 0.8


def lay_out(
    settings: Settings, inspected: InspectedEnv, cpus: int, node_cpus: int, max_instances: int
) -> ClusterLayout:
    """For `cpus` free CPUs, on nodes with `node_cpus` each, like the one that was inspected."""
    vector_size, envs, actors = inspected.fixed_num_envs, settings.envs, settings.workers
    max_actors = 0
    if envs and vector_size:
        if envs % vector_size or actors not in (None, envs // vector_size):
            raise UsageError(
                f"This is a vector env of {vector_size} instances, and each actor has one such "
                "env. Leave --envs unset, and give the number of actors as --workers."
            )
        actors = envs // vector_size
    elif envs:
        actors = actors or min(envs, cpus)
    elif inspected.env.may_be_one_server:
        actors = actors or 1
        envs = actors * (vector_size or 1)
    else:
        allowed = max_instances // (actors or cpus)
        each = vector_size or max(1, min(_instances_each(inspected, node_cpus), allowed))
        if not actors:
            max_actors = max_instances // each
            actors = max(1, min(cpus, max_actors))
        envs = actors * each
    check_workers(actors, envs, is_vector_env=False)
    return ClusterLayout(split_evenly(envs, actors), max_actors, _actor_layout(settings, inspected))


def _instances_each(inspected: InspectedEnv, node_cpus: int) -> int:
    env, each = inspected.env, 1
    if _is_cheap(env) and env.sharing == INDEPENDENT:
        each = math.ceil(defaults.ENVS / inspected.spec.usual_agents)
    elif env.waits and not _is_a_simulator(env):
        to_fill_a_cpu = env.seconds / max(env.cpu_seconds, 1e-9)
        each = math.ceil(min(to_fill_a_cpu, MAX_WAITING_INSTANCES / node_cpus))
    memory = _MEMORY_SHARE * inspected.free_bytes / node_cpus
    return min(each, int(memory / max(env.instance_bytes, 1)))


def _actor_layout(settings: Settings, inspected: InspectedEnv) -> ActorLayout:
    env, is_vector_env = inspected.env, bool(inspected.fixed_num_envs)
    keys = {*NEED_WORKERS, "env_threads", "action_delay"} - {"workers"}
    needs_workers = any(getattr(settings, key) for key in keys)
    can_use_threads = env.sharing == INDEPENDENT and not is_vector_env
    wants_threads = env.gets_threads(settings.env_threads) and (
        bool(settings.env_threads) or not _is_a_simulator(env)
    )
    return ActorLayout(
        is_inline=_is_cheap(env)
        and (env.sharing == INDEPENDENT or is_vector_env)
        and not needs_workers,
        is_threaded=can_use_threads and wants_threads,
        is_vector_env=is_vector_env,
        python=settings.python,
        step_timeout=settings.step_timeout,
        recycle_memory=settings.recycle_memory,
    )


def _is_a_simulator(env: EnvMeasurements) -> bool:
    return bool(env.has_children or env.runs_as or env.has_crashed)


def _is_cheap(env: EnvMeasurements) -> bool:
    return env.seconds < _CHEAP_STEP and not (_is_a_simulator(env) or env.wants_threads())
