"""Make the envs where a plan wants them, and put a collector in front of them."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from outpace.actors.actor import Order
from outpace.actors.gather import Gatherer
from outpace.collect import Collector, Source
from outpace.config import defaults, stored
from outpace.config.schema import Config
from outpace.machine import usable_cores
from outpace.plan import Plan, workers_for
from outpace.policies.contract import Network, Policy, Snapshot
from outpace.pool import InlinePool
from outpace.workers.crew import Crew
from outpace.workers.pool import WorkerPool
from outpace.workers.site import threads_each
from outpace_worker.errors import UsageError
from outpace_worker.host import Recipe
from outpace_worker.launch import Launcher, Preprocessing

Host = Launcher | Crew


def open_host(given: Mapping[str, Any], kind: str) -> Host:
    """It has made one copy, and knows the Spec. With workers, no env code runs in this process."""
    recipe = Recipe(given["env"], given["env_args"], Preprocessing.among(given), given["seed"])
    if kind == "inline":
        return recipe.launch()
    python = given.get("python")
    if python and not shutil.which(python):
        raise UsageError(
            f"There is no interpreter at {python}. Give --python the path of a Python interpreter, "
            "such as ~/sim/bin/python, or correct it in the run's config.yaml."
        )
    if python and not isinstance(recipe.env, str):
        recipe = recipe._replace(env=stored.name_of(recipe.env))
        if recipe.env == stored.UNNAMED:
            raise UsageError(
                "Another interpreter can only be given the env by name. Put it in a file of its "
                "own, and name it as file.py:Name."
            )
    cores = usable_cores()
    workers = workers_for(kind, given.get("envs", defaults.ENVS), given.get("workers"), cores)
    threads = 1 if given.get("deterministic") else threads_each(workers, cores)
    return Crew(recipe, python, threads, given.get("step_timeout"), given.get("recycle_memory"))


def hire(host: Host, config: Config, plan: Plan) -> bool:
    """Start the other workers, which takes a while. Says whether each copy gets a thread."""
    if not isinstance(host, Crew):
        return False
    if host.ticks_together and (config.recycle_episodes or config.recycle_memory):
        raise UsageError("A vector env's copies cannot be recycled. Give a single env instead.")
    can_thread = plan.kind == "central" and plan.envs > plan.workers and not host.fixed_count
    threaded = can_thread and not config.deterministic
    if threaded:
        threaded = host.copies_mostly_wait() if config.env_threads is None else config.env_threads
    host.hire(plan.envs, plan.workers)
    return threaded


def collector_for(
    host: Host, config: Config, plan: Plan, policy: Policy, capacity: int, threaded: bool
) -> Source:
    if isinstance(host, Launcher):
        # A native vector env hides its copies from a callback, and is tried out on a spare one.
        try_native = config.native_vector and not config.callback and not config.max_copies
        pool = InlinePool(host.start(plan.envs, try_native))
        return Collector(pool, policy, capacity, plan.overlap)
    workers = WorkerPool(
        host,
        lock_step=config.deterministic,
        threaded=threaded,
        may_spin=plan.workers + 1 + plan.overlap <= usable_cores(),
        recycle_episodes=config.recycle_episodes,
    )
    return Collector(workers, policy, capacity, plan.overlap)


def gatherer_for(
    host: Host,
    config: Config,
    plan: Plan,
    network: Network,
    snapshot: Snapshot,
    capacity: int,
    most_steps: float,
) -> Source:
    assert isinstance(host, Crew)
    order = Order(
        streams=range(0),
        network=replace(network, encoder=config.encoder),
        backend="compiled" if network.is_plain and config.backend != "torch" else "torch",
        snapshot=snapshot,
        largest_piece=config.rollout_steps // plan.workers + plan.envs,
        lock_step=config.deterministic,
        recycle_episodes=config.recycle_episodes,
    )
    return Gatherer(host, order, capacity, plan.overlap, most_steps)
