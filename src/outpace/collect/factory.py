"""Open the host that a kind of plan needs, with its first env instance."""

from __future__ import annotations

import shutil
from typing import Any

from outpace.collect.env_workers import MIN_START_SECONDS
from outpace.collect.host import LocalHost
from outpace.collect.inline_host import InlineHost
from outpace.collect.worker_host import WorkerHost
from outpace.config import defaults, simulators, stored
from outpace.config.plan import workers_for
from outpace.config.schema import Settings
from outpace.processes.group import threads_each
from outpace.utils.machine import usable_cores
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.errors import UsageError
from outpace_worker.ipc.serve import EnvConfig


def open_host(settings: Settings, kind: str, evaluates: bool = False) -> LocalHost:
    if kind == "inline":
        return InlineHost(env_config_for(settings, evaluates=evaluates))
    return open_workers(settings, kind, evaluates=evaluates)


def open_workers(
    settings: Settings,
    kind: str,
    default_timeout: float | None = None,
    first_instance: int = 0,
    evaluates: bool = False,
) -> WorkerHost:
    """No env code runs in this process."""
    python = settings.python
    if python and not shutil.which(python):
        raise UsageError(
            f"There is no interpreter at {python}. Give --python the path of a Python interpreter, "
            "such as ~/sim/bin/python, or correct it in the run's config.yaml."
        )
    env_config = env_config_for(settings, first_instance, evaluates)
    # Libraries size their thread pools as they load, before there is a plan: assume many workers.
    cores = usable_cores()
    default_envs = cores if settings.plan == "auto" else defaults.ENVS
    envs = settings.envs or settings.max_copies or default_envs
    workers = workers_for(kind, envs, settings.workers, cores)
    threads = 1 if settings.deterministic else threads_each(workers, cores)
    timeout, min_start = settings.step_timeout, MIN_START_SECONDS
    if default_timeout and not simulators.prefix_of(env_config.env):  # Simulators start slowly.
        timeout, min_start = timeout or default_timeout, 0.0
    return WorkerHost(env_config, python, threads, timeout, settings.recycle_memory, min_start)


def env_config_for(
    settings: Settings, first_instance: int = 0, evaluates: bool = False
) -> EnvConfig:
    env = settings.env
    args = simulators.args_for_an_instance(env, settings.env_args)
    expert = settings.expert
    if settings.python:
        env, expert = _by_name(env, "env"), _by_name(expert, "expert")
    preprocessing = Preprocessing.select(settings.set_values())
    preprocessing["hindsight"] = settings.may_relabel_goals
    return EnvConfig(
        env, args, preprocessing, settings.seed, first_instance, evaluates, expert,
        seeds_every_episode=evaluates and can_seed_every_episode(settings),
    )  # fmt: skip


def can_seed_every_episode(settings: Settings) -> bool:
    """Habitat goes through a list of episodes, which a seed would start again."""
    return simulators.prefix_of(settings.env) != "habitat"


def _by_name(code: Any, role: str) -> Any:
    name = code if isinstance(code, str) else stored.name_of(code)
    if name == stored.UNNAMED:
        raise UsageError(
            f"Another interpreter can only be given the {role} by name. Put it in a file of its "
            "own, and name it as file.py:Name."
        )
    return name
