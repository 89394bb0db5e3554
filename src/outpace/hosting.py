"""Make the envs where a plan wants them, and put a collector in front of them."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from outpace import backends
from outpace.actors.actor import Order
from outpace.actors.gather import Gatherer
from outpace.collect import Collector, Source
from outpace.config import defaults, simulators, stored
from outpace.config.schema import Config
from outpace.inline import RestartingPool
from outpace.machine import usable_cores
from outpace.plan import Plan, tries_native, workers_for
from outpace.policies.contract import Network, Snapshot
from outpace.pool import InlinePool
from outpace.workers.crew import LEAST_MAKING_SECONDS, Crew
from outpace.workers.pool import WorkerPool
from outpace.workers.site import threads_each
from outpace_worker.errors import UsageError
from outpace_worker.host import Recipe
from outpace_worker.launch import Launcher, Preprocessing

Host = Launcher | Crew


def open_host(
    given: Mapping[str, Any],
    kind: str,
    usual_timeout: float | None = None,
    first_copy: int = 0,
    evaluates: bool = False,
) -> Host:
    """It has made one copy, and knows the Spec. With workers, no env code runs in this process."""
    args = simulators.args_for_a_copy(given["env"], given["env_args"])
    recipe = Recipe(
        given["env"], args, Preprocessing.among(given), given["seed"], first_copy, evaluates
    )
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
    # Libraries size their thread pools as they load, before there is a plan: allow for the most.
    cores = usable_cores()
    usual = cores if given.get("plan", "auto") == "auto" else defaults.ENVS
    envs = given.get("envs") or given.get("max_copies") or usual
    workers = workers_for(kind, envs, given.get("workers"), cores)
    threads = 1 if given.get("deterministic") else threads_each(workers, cores)
    timeout, least_making = given.get("step_timeout"), LEAST_MAKING_SECONDS
    if usual_timeout and not simulators.prefix_of(recipe.env):  # Those take long to start.
        timeout, least_making = timeout or usual_timeout, 0.0
    return Crew(recipe, python, threads, timeout, given.get("recycle_memory"), least_making)


def collector_for(
    host: Host,
    config: Config,
    plan: Plan,
    network: Network,
    snapshot: Snapshot,
    *,
    capacity: int,
    seed: int,
    most_steps: float,
    spool: str | None = None,
) -> Source:
    streams = plan.envs * network.spec.agents
    if isinstance(host, Crew) and plan.kind == "actors":
        order = Order(
            copies=range(0),  # The gatherer fills in each actor's own.
            network=replace(network, encoder=config.encoder),
            backend=plan.act_backend,
            snapshot=snapshot,
            largest_piece=config.rollout_steps // plan.workers + streams,
            lock_step=config.deterministic,
            recycle_episodes=config.recycle_episodes,
            all_copies=plan.envs,
            spool=spool,
        )
        return Gatherer(host, order, capacity, plan.overlap, most_steps)
    return local_collector(
        host, config, plan, network, snapshot, capacity=capacity, seed=seed, spool=spool
    )


def local_collector(
    host: Host,
    config: Config,
    plan: Plan,
    network: Network,
    snapshot: Snapshot,
    *,
    capacity: int,
    seed: int,
    spool: str | None,
    all_copies: int | None = None,
) -> Collector:
    """One that acts in this process. `all_copies` counts those of other machines too."""
    streams = plan.envs * network.spec.agents
    policy = backends.make_policy(
        network, plan.act_backend, plan.act_device, streams, seed, plan.cuda_graphs
    )
    backends.warm_up_policy(policy, snapshot)
    if isinstance(host, Launcher):
        start = partial(host.start, plan.envs, tries_native(config), among=all_copies, spool=spool)
        # On a cluster it is the trainer that restarts an actor's copies.
        pool = InlinePool(start(None)) if all_copies else RestartingPool(host, start)
        return Collector(pool, policy, capacity, plan.overlap)
    workers = WorkerPool(
        host,
        lock_step=config.deterministic,
        threaded=plan.env_threads,
        may_spin=plan.workers + 1 + plan.overlap <= usable_cores(),
        recycle_episodes=config.recycle_episodes,
        spool=spool,
        all_copies=all_copies,
    )
    return Collector(workers, policy, capacity, plan.overlap)
