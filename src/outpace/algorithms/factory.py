"""Build the policy and the learner that a plan names. PyTorch is imported only if it is needed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

from threadpoolctl import threadpool_limits

from outpace.algorithms import off_policy, on_policy
from outpace.algorithms.base import Learner
from outpace.algorithms.impala import impala
from outpace.algorithms.off_policy import OffPolicy, OffPolicyConfig
from outpace.algorithms.on_policy import OnPolicy, OnPolicyConfig
from outpace.algorithms.ppo import ppo
from outpace.config import defaults
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.replay import Replay
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec, Policy
from outpace.utils.allocator import keeping_freed_memory
from outpace.utils.machine import Cores, usable_cores

Backend = on_policy.Backend | off_policy.Backend
LearnerConfig = TypeVar("LearnerConfig", OnPolicyConfig, OffPolicyConfig)


def make_policy(
    network: NetworkSpec,
    backend: str,
    device: str,
    trajectories: int,
    seed: int,
    graphs: bool = False,
) -> Policy:
    if backend == "compiled":
        from outpace.nn.compiled.policy import CompiledPolicy

        return CompiledPolicy(network, trajectories, seed)
    from outpace.nn.pytorch import TorchPolicy

    return TorchPolicy(network, trajectories, seed, device, graphs and device.startswith("cuda"))


def make_backend(config: Config, network: NetworkSpec, plan: Plan, cores: Cores) -> Backend:
    graphs = plan.cuda_graphs and plan.device.startswith("cuda")
    if network.is_off_policy:
        from outpace.algorithms import off_policy_torch, rainbow, sac

        kind = sac.SAC if config.algo == "sac" else rainbow.Rainbow
        algorithm = kind(network, plan.device, config.seed)
        return off_policy_torch.TorchBackend(algorithm, config.target_rate, cores, graphs)
    settings = _part_of(config, OnPolicyConfig)
    if plan.backend == "compiled":
        from outpace.algorithms.on_policy_compiled import CompiledBackend

        return CompiledBackend(network, settings, config.seed, cores)
    from outpace.algorithms.on_policy_torch import TorchBackend

    fast_paths = graphs, plan.mixed_precision
    return TorchBackend(network, settings, config.seed, plan.device, cores, *fast_paths)


def make_learner(
    config: Config, network: NetworkSpec, backend: Backend, cores: Cores, replay: Replay | None
) -> Learner:
    """Off policy, and only then, it needs a replay."""
    normalizer = Normalizer.unknown(network.spec, config.normalize)
    if replay is None:
        algorithm = ppo if config.algo == "ppo" else impala
        own = cast(on_policy.Backend, backend)
        return OnPolicy(algorithm, _part_of(config, OnPolicyConfig), own, normalizer, config.seed)
    ratios = defaults.update_ratios(config, network.spec)
    settings = _part_of(config, OffPolicyConfig, update_ratios=ratios)
    return OffPolicy(
        settings, cast(off_policy.Backend, backend), replay, normalizer, config.seed, cores
    )


def learner_for_timing(
    config: Config, network: NetworkSpec, backend: Backend, rollout: Rollout, passes: int = 1
) -> Learner:
    """One that has observed this rollout, and whose next `step` takes so many epochs over it.

    Off policy, it takes so many gradient steps.
    """
    ratio = (passes + 0.5) / len(rollout.steps())
    config = replace(config, epochs=passes, update_ratio=ratio, learning_starts=0)
    replay = Replay(network.spec, rollout.size) if network.is_off_policy else None
    learner = make_learner(config, network, backend, Cores(1, 1), replay)
    learner.observe(rollout)
    return learner


def warm_up_policy(policy: Policy, snapshot: Snapshot) -> None:
    """Compile or load its kernels now: a simulator must not wait for that in mid-episode."""
    policy.load(snapshot)
    policy.act(Rollout(snapshot.normalizer.spec, 1, policy.memory), 0, 0)


def warm_up_backend(config: Config, network: NetworkSpec, backend: Backend, will_lag: bool) -> None:
    rollout = Rollout(network.spec, 2, network.memory)
    rollout.size = 2
    rollout["successor"][:] = 1, NO_ROW
    rollout["version"][:] = -will_lag
    untouched = backend.weights()
    learner_for_timing(config, network, backend, rollout).step(0.0)
    backend.restore(untouched, None)


@contextmanager
def tuned_libraries(plan: Plan, deterministic: bool) -> Iterator[Cores]:
    """Set process-wide switches for the length of a run, and put them back."""
    cores, used = usable_cores(), {plan.backend, plan.act_backend}
    with ExitStack() as stack:
        if "compiled" in used:
            import scipy.linalg.cython_blas  # noqa: F401  A library must be loaded to be limited.

            # These matrices are too small to share between threads; whole networks are shared.
            stack.enter_context(threadpool_limits(1, "blas"))
        if "torch" in used:
            torchs = stack.enter_context(_tuned_torch(plan, deterministic))
            cores = min(cores, torchs) if plan.backend == "torch" else cores
        yield Cores(cores, min(cores, plan.learn_threads))


@contextmanager
def _tuned_torch(plan: Plan, deterministic: bool) -> Iterator[int]:
    """Gives the most threads that the user lets PyTorch have."""
    import torch

    threads, was_strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    is_strict = deterministic and not was_strict and {plan.device, plan.act_device} != {"cpu"}
    torch.set_num_threads(min(threads, plan.act_threads))
    if is_strict:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with keeping_freed_memory():
            yield threads
    finally:
        torch.set_num_threads(threads)
        if is_strict:
            torch.use_deterministic_algorithms(False)


def _part_of(config: Config, kind: type[LearnerConfig], **more: Any) -> LearnerConfig:
    known = config.all_values() | more
    return kind(**{entry.name: known[entry.name] for entry in fields(kind)})


def greedy_policy(
    network: NetworkSpec, snapshot: Snapshot, trajectories: int, seed: int = 0
) -> Policy:
    backend = "compiled" if network.is_plain else "torch"
    policy = make_policy(network, backend, "cpu", trajectories, seed)
    policy.load(snapshot.greedy())
    return policy
