"""How many actors a cluster gets, and how each runs its copies. It starts nothing."""

from __future__ import annotations

import math

from outpace.collect.ray.layout import ADDS, FIXED, SPLITS, RayLayout
from outpace.config import defaults
from outpace.config.plan import NEED_WORKERS, check_workers
from outpace.config.schema import Settings
from outpace.planner.choose import MOST_WAITING_INSTANCES
from outpace.planner.scout import InspectedEnv
from outpace.processes.group import share_out
from outpace_worker.checks.shared_state import APART
from outpace_worker.errors import UsageError

_CHEAP_STEP = 1e-3  # Seconds. Below it, a message to a worker would cost a tenth of the step.
_MEMORY_SHARE = 0.8


def lay_out(
    settings: Settings,
    inspected: InspectedEnv,
    cpus: int,
    node_cpus: int,
    most_instances: float,
) -> RayLayout:
    """For so many free CPUs, on nodes like the one that was scouted, which has `node_cpus`."""
    env, whole = inspected.env, inspected.fixed_count
    envs, actors = settings.envs, settings.workers
    may_share = env.sharing == APART or bool(whole)
    is_a_simulator = bool(env.has_children or env.runs_as or env.has_crashed)
    needs_workers = any(getattr(settings, key) for key in NEED_WORKERS if key != "workers")
    needs_workers |= bool(settings.env_threads or settings.action_delay)
    is_cheap = env.seconds < _CHEAP_STEP and not (is_a_simulator or env.wants_threads())
    is_threaded = may_share and not whole and env.gets_threads(settings.env_threads)
    is_threaded &= bool(settings.env_threads) or not is_a_simulator

    each = 1
    if whole:
        each = whole
    elif is_cheap and may_share:
        each = math.ceil(defaults.ENVS / inspected.spec.usual_agents)
    elif env.waits and not is_a_simulator:  # As many as keep a CPU busy, within reason.
        busy = env.seconds / max(env.cpu_seconds, 1e-9)
        each = math.ceil(min(busy, MOST_WAITING_INSTANCES / node_cpus))
    if not whole:
        room = _MEMORY_SHARE * inspected.free_bytes / node_cpus
        each = max(1, min(each, int(room / max(env.instance_bytes, 1))))

    growth = FIXED
    if envs and whole:
        if envs % whole or (actors or envs // whole) != envs // whole:
            raise UsageError(
                f"This env comes ready-made as {whole} copies, and each actor has one such. "
                "Leave --envs unset, and give the number of actors as --workers."
            )
        actors = envs // whole
    elif envs:
        growth, actors = FIXED if actors else SPLITS, actors or min(envs, cpus)
    elif env.may_be_one_server:
        actors, each = actors or 1, whole or 1
    else:
        each = whole or int(max(1, min(each, most_instances // (actors or cpus))))
        growth = FIXED if actors else ADDS
        actors = actors or int(max(1, min(cpus, most_instances // each)))
    envs = envs or actors * each
    check_workers(actors, envs, is_one_env=False)
    is_inline = is_cheap and may_share and not needs_workers
    return RayLayout(
        share_out(envs, actors), growth, most_instances, is_inline, is_threaded, bool(whole)
    )
