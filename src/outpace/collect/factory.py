"""Make the envs where a plan wants them, and put a collector in front of them."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import partial

from outpace.algorithms import factory
from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool
from outpace.collect.collector import Collector, RolloutSource
from outpace.collect.env_workers import LEAST_MAKING_SECONDS, EnvWorkers
from outpace.collect.inline_pool import RestartingPool
from outpace.collect.pool import InlinePool
from outpace.collect.worker_pool import WorkerPool
from outpace.config import defaults, simulators, stored
from outpace.config.plan import Plan, tries_native, workers_for
from outpace.config.schema import Config, Settings
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.processes.group import threads_each
from outpace.utils.machine import usable_cores
from outpace_worker.envs.factory import EnvFactory, Preprocessing
from outpace_worker.errors import UsageError
from outpace_worker.ipc.serve import EnvConfig

Host = EnvFactory | EnvWorkers


def open_host(
    settings: Settings,
    kind: str,
    usual_timeout: float | None = None,
    first_instance: int = 0,
    evaluates: bool = False,
) -> Host:
    """It has made one copy, and knows the Spec. With workers, no env code runs in this process."""
    args = simulators.args_for_an_instance(settings.env, settings.env_args)
    env_config = EnvConfig(
        settings.env,
        args,
        Preprocessing.among(settings.set_values()),
        settings.seed,
        first_instance,
        evaluates,
    )
    if kind == "inline":
        return env_config.launch()
    python = settings.python
    if python and not shutil.which(python):
        raise UsageError(
            f"There is no interpreter at {python}. Give --python the path of a Python interpreter, "
            "such as ~/sim/bin/python, or correct it in the run's config.yaml."
        )
    if python and not isinstance(env_config.env, str):
        env_config = env_config._replace(env=stored.name_of(env_config.env))
        if env_config.env == stored.UNNAMED:
            raise UsageError(
                "Another interpreter can only be given the env by name. Put it in a file of its "
                "own, and name it as file.py:Name."
            )
    # Libraries size their thread pools as they load, before there is a plan: allow for the most.
    cores = usable_cores()
    usual = cores if settings.plan == "auto" else defaults.ENVS
    envs = settings.envs or settings.max_copies or usual
    workers = workers_for(kind, envs, settings.workers, cores)
    threads = 1 if settings.deterministic else threads_each(workers, cores)
    timeout, least_making = settings.step_timeout, LEAST_MAKING_SECONDS
    if usual_timeout and not simulators.prefix_of(env_config.env):  # Those take long to start.
        timeout, least_making = timeout or usual_timeout, 0.0
    return EnvWorkers(env_config, python, threads, timeout, settings.recycle_memory, least_making)


def collector_for(
    host: Host,
    config: Config,
    plan: Plan,
    network: NetworkSpec,
    snapshot: Snapshot,
    *,
    capacity: int,
    seed: int,
    most_steps: float,
    frame_queue: str | None = None,
) -> RolloutSource:
    trajectories = plan.envs * network.spec.agents
    if isinstance(host, EnvWorkers) and plan.kind == "actors":
        order = ActorConfig(
            instances=range(0),  # The gatherer fills in each actor's own.
            network=replace(network, encoder=config.encoder),
            backend=plan.act_backend,
            snapshot=snapshot,
            largest_fragment=config.rollout_steps // plan.workers + trajectories,
            lock_step=config.deterministic,
            recycle_episodes=config.recycle_episodes,
            total_instances=plan.envs,
            frame_queue=frame_queue,
        )
        return ActorPool(host, order, capacity, plan.overlap, most_steps)
    return local_collector(
        host, config, plan, network, snapshot, capacity=capacity, seed=seed, frame_queue=frame_queue
    )


def local_collector(
    host: Host,
    config: Config,
    plan: Plan,
    network: NetworkSpec,
    snapshot: Snapshot,
    *,
    capacity: int,
    seed: int,
    frame_queue: str | None,
    total_instances: int | None = None,
) -> Collector:
    """One that acts in this process. `all_copies` counts those of other machines too."""
    trajectories = plan.envs * network.spec.agents
    policy = factory.make_policy(
        network, plan.act_backend, plan.act_device, trajectories, seed, plan.cuda_graphs
    )
    factory.warm_up_policy(policy, snapshot)
    if isinstance(host, EnvFactory):
        start = partial(
            host.start,
            plan.envs,
            tries_native(config),
            among=total_instances,
            frame_queue=frame_queue,
        )
        # On a cluster it is the trainer that restarts an actor's copies.
        pool = InlinePool(start(None)) if total_instances else RestartingPool(host, start)
        return Collector(pool, policy, capacity, plan.overlap)
    workers = WorkerPool(
        host,
        lock_step=config.deterministic,
        threaded=plan.env_threads,
        may_spin=plan.workers + 1 + plan.overlap <= usable_cores(),
        recycle_episodes=config.recycle_episodes,
        frame_queue=frame_queue,
        total_instances=total_instances,
    )
    return Collector(workers, policy, capacity, plan.overlap)
