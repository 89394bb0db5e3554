"""How many actors a cluster gets, and how each runs its copies. It starts nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outpace.config import defaults
from outpace.plan import NEED_WORKERS, check_workers
from outpace.planner.choose import MOST_WAITING_COPIES
from outpace.planner.scout import Scouted
from outpace.workers.site import share_out
from outpace_worker.errors import UsageError
from outpace_worker.sharing import APART

_CHEAP_STEP = 1e-3  # Seconds. Below it, a message to a worker would cost a tenth of the step.
_MEMORY_SHARE = 0.8
FIXED, ADDS, SPLITS = "fixed", "adds", "splits"  # What a CPU that comes free is used for.


@dataclass(frozen=True)
class Layout:
    shares: list[range]  # Of the copies, for each actor at the start.
    growth: str
    most_copies: float
    is_inline: bool  # Whether an actor steps its copies itself.
    is_threaded: bool  # If not, whether they share a worker, with a thread each.
    is_one_env: bool

    def workers_for(self, copies: int) -> int:
        """Of one actor."""
        return 0 if self.is_inline else 1 if self.is_threaded or self.is_one_env else copies


def lay_out(
    given: Mapping[str, Any], scouted: Scouted, cpus: int, node_cpus: int, most_copies: float
) -> Layout:
    """For so many free CPUs, on nodes like the one that was scouted, which has `node_cpus`."""
    env, whole = scouted.env, scouted.fixed_count
    envs, actors = given.get("envs"), given.get("workers")
    may_share = env.sharing == APART or bool(whole)
    is_a_simulator = bool(env.has_children or env.runs_as or env.has_crashed)
    needs_workers = any(given.get(key) for key in NEED_WORKERS if key != "workers")
    needs_workers |= bool(given.get("env_threads") or given.get("action_delay"))
    is_cheap = env.seconds < _CHEAP_STEP and not (is_a_simulator or env.wants_threads())
    is_threaded = may_share and not whole and env.gets_threads(given.get("env_threads"))
    is_threaded &= bool(given.get("env_threads")) or not is_a_simulator

    each = 1
    if whole:
        each = whole
    elif is_cheap and may_share:
        each = math.ceil(defaults.ENVS / scouted.spec.usual_agents)
    elif env.waits and not is_a_simulator:  # As many as keep a CPU busy, within reason.
        busy = env.seconds / max(env.cpu_seconds, 1e-9)
        each = math.ceil(min(busy, MOST_WAITING_COPIES / node_cpus))
    if not whole:
        room = _MEMORY_SHARE * scouted.free_bytes / node_cpus
        each = max(1, min(each, int(room / max(env.copy_bytes, 1))))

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
        each = whole or int(max(1, min(each, most_copies // (actors or cpus))))
        growth = FIXED if actors else ADDS
        actors = actors or int(max(1, min(cpus, most_copies // each)))
    envs = envs or actors * each
    check_workers(actors, envs, is_one_env=False)
    is_inline = is_cheap and may_share and not needs_workers
    return Layout(share_out(envs, actors), growth, most_copies, is_inline, is_threaded, bool(whole))
