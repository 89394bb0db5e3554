"""Build the policy and the learner that a plan names. PyTorch is imported only if it is needed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from threadpoolctl import threadpool_limits

from outpace.allocator import keeping_freed_memory
from outpace.config.schema import Config
from outpace.learners.contract import Learner
from outpace.learners.ppo import PPO, Backend, PPOConfig
from outpace.machine import Cores, usable_cores
from outpace.normalize import Normalizer
from outpace.plan import Plan, share_cores
from outpace.policies.contract import Network, Policy, Snapshot
from outpace.rollout import NO_ROW, Rollout


def make_policy(
    network: Network, backend: str, device: str, streams: int, seed: int | None
) -> Policy:
    """With no seed, the policy takes its likeliest action."""
    if backend == "compiled":
        from outpace.policies.compiled import CompiledPolicy

        return CompiledPolicy(network, streams, seed)
    from outpace.policies.pytorch import TorchPolicy

    return TorchPolicy(network, streams, seed, device)


def make_learner(config: Config, network: Network, plan: Plan, cores: Cores) -> Learner:
    ppo = PPOConfig(**{entry.name: getattr(config, entry.name) for entry in fields(PPOConfig)})
    backend: Backend
    if plan.backend == "compiled":
        from outpace.learners.ppo_compiled import CompiledBackend

        backend = CompiledBackend(network, ppo, config.seed, cores)
    else:
        from outpace.learners.ppo_torch import TorchBackend

        backend = TorchBackend(network, ppo, config.seed, plan.device, cores)
    return PPO(ppo, backend, Normalizer.unknown(network.spec, config.normalize), config.seed)


def warm_up_policy(policy: Policy, snapshot: Snapshot) -> None:
    """Compile or load its kernels now: a simulator must not wait for that in mid-episode."""
    policy.load(snapshot)
    policy.act(Rollout(snapshot.normalizer.spec, 1), 0, 0)


def warm_up_learner(learner: Learner, will_lag: bool) -> None:
    untouched = learner.snapshot()
    rollout = Rollout(untouched.normalizer.spec, 2)
    rollout.size = 2
    rollout["successor"][:] = 1, NO_ROW
    rollout["version"][:] = untouched.version - will_lag
    learner.observe(rollout)
    learner.step(0.0)
    learner.restore(untouched, None)


@contextmanager
def tuned_libraries(plan: Plan, deterministic: bool) -> Iterator[Cores]:
    """Set process-wide switches for the length of a run, and put them back."""
    cores = usable_cores()
    if plan.backend == "compiled":
        import scipy.linalg.cython_blas  # noqa: F401  A library must be loaded to be limited.

        # These matrices are too small to share between threads; whole networks are shared instead.
        with threadpool_limits(1, "blas"):
            yield Cores(cores, share_cores(plan, deterministic, cores).learning)
        return
    import torch

    threads, was_strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    was_timed = torch.backends.cudnn.benchmark
    shares = share_cores(plan, deterministic, cores)
    torch.set_num_threads(min(threads, shares.acting))
    if plan.device != "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic or was_strict)
        torch.backends.cudnn.benchmark = not deterministic
    try:
        with keeping_freed_memory():
            yield Cores(min(threads, cores), min(threads, shares.learning))
    finally:
        torch.set_num_threads(threads)
        if plan.device != "cpu":
            torch.use_deterministic_algorithms(was_strict)
            torch.backends.cudnn.benchmark = was_timed
