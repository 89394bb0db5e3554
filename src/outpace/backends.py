"""Build the policy and the learner that a plan names. PyTorch is imported only if it is needed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields

from threadpoolctl import threadpool_limits

from outpace.allocator import keeping_freed_memory
from outpace.config.schema import Config
from outpace.learners.contract import Learner
from outpace.learners.ppo import PPO, Backend, PPOConfig
from outpace.machine import Cores, usable_cores
from outpace.normalize import Normalizer
from outpace.plan import Plan
from outpace.policies.contract import Network, Policy, Snapshot
from outpace.rollout import NO_ROW, Rollout


def make_policy(
    network: Network,
    backend: str,
    device: str,
    streams: int,
    seed: int | None,
    graphs: bool = False,
) -> Policy:
    """With no seed, the policy takes its likeliest action."""
    if backend == "compiled":
        from outpace.policies.compiled import CompiledPolicy

        return CompiledPolicy(network, streams, seed)
    from outpace.policies.pytorch import TorchPolicy

    return TorchPolicy(network, streams, seed, device, graphs and device.startswith("cuda"))


def make_backend(config: Config, network: Network, plan: Plan, cores: Cores) -> Backend:
    if plan.backend == "compiled":
        from outpace.learners.ppo_compiled import CompiledBackend

        return CompiledBackend(network, _ppo(config), config.seed, cores)
    from outpace.learners.ppo_torch import TorchBackend

    fast_paths = plan.cuda_graphs and plan.device.startswith("cuda"), plan.mixed_precision
    return TorchBackend(network, _ppo(config), config.seed, plan.device, cores, *fast_paths)


def make_learner(config: Config, network: Network, backend: Backend) -> Learner:
    normalizer = Normalizer.unknown(network.spec, config.normalize)
    return PPO(_ppo(config), backend, normalizer, config.seed)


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


def _ppo(config: Config) -> PPOConfig:
    return PPOConfig(**{entry.name: getattr(config, entry.name) for entry in fields(PPOConfig)})
