"""The plan for a kind that the user named, made without measuring anything."""

from __future__ import annotations

from dataclasses import replace

from outpace.config.plan import Plan, check_workers, workers_for
from outpace.config.schema import Config
from outpace.nn.policy import NetworkSpec
from outpace.planner.gpu import found_device
from outpace_worker.errors import UsageError


def plan_by_rule(
    config: Config, network: NetworkSpec, kind: str, is_vector_env: bool, cores: int
) -> Plan:
    workers = workers_for(kind, 1 if is_vector_env else config.envs, config.workers, cores)
    check_workers(workers, config.envs, is_vector_env)
    overlap, device = default_overlap(config, network, kind), default_device(config, network)
    wanted = device if config.act_device == "auto" else found_device(config.act_device)
    act_device = acting_device(wanted, device, kind, overlap)
    plan = Plan(
        kind, config.envs, workers, device, learning_backend_on(device, config, network), overlap,
        act_device, backend_on(act_device, config, network), cores, cores,
    )  # fmt: skip
    if config.deterministic or not overlap:  # The number of threads changes how sums round.
        return plan
    left = max(0, cores - workers)
    return replace(plan, act_threads=1 + left // 4, learn_threads=max(1, left - 1 - left // 4))


def default_overlap(config: Config, network: NetworkSpec, kind: str) -> bool:
    """An off-policy learner overlaps even under `inline`, to fill idle time."""
    if config.overlap is not None:
        return config.overlap
    return (kind != "inline" or network.is_off_policy) and not config.deterministic


def acting_device(wanted: str, learning_device: str, kind: str, overlap: bool) -> str:
    shares_mps = overlap and wanted == learning_device == "mps"  # Two threads can abort on it.
    return "cpu" if kind == "actors" or shares_mps else wanted


def default_device(config: Config, network: NetworkSpec) -> str:
    can_compile = network.can_compile and config.device in ("auto", "cpu")
    if config.backend == "compiled" and not can_compile:
        raise UsageError(
            "backend=compiled is only for the CPU, with no GRU, Nature CNN or encoder of yours. "
            "Leave backend unset."
        )
    is_for_the_cpu = config.backend == "compiled" or (network.is_plain and config.backend == "auto")
    return "cpu" if can_compile and is_for_the_cpu else found_device(config.device)


def backend_on(device: str, config: Config, network: NetworkSpec) -> str:
    can_compile = network.can_compile and device == "cpu" and config.backend != "torch"
    return "compiled" if can_compile else "torch"


def learning_backend_on(device: str, config: Config, network: NetworkSpec) -> str:
    return backend_on(device, config, network) if network.algorithm.compiled_backend else "torch"
