"""Build the policy and the learner for a plan. PyTorch is imported only if the plan needs it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from typing import cast

from threadpoolctl import threadpool_limits

from outpace.algorithms.base import Backend, Learner
from outpace.algorithms.off_policy import OffPolicyBackend, OffPolicyLearner
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.algorithms.on_policy_backend import OnPolicyBackend
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.replay import Replay
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkPolicy, NetworkSpec, Policy
from outpace.utils.allocator import keeping_freed_memory
from outpace.utils.machine import usable_cores
from outpace.utils.threads import Cores


def make_policy(
    network: NetworkSpec,
    backend: str,
    device: str,
    trajectories: int,
    seed: int,
    graphs: bool = False,
    cores: Cores | None = None,
) -> NetworkPolicy:
    """Without `cores`, PyTorch acts on as many threads as the caller has."""
    if backend == "compiled":
        from outpace.nn.compiled.policy import CompiledPolicy

        return CompiledPolicy(network, trajectories, seed)
    from outpace.nn.pytorch import TorchPolicy

    return TorchPolicy(network, trajectories, seed, device, graphs, cores)


def cpu_backend(network: NetworkSpec) -> str:
    return "compiled" if network.can_compile else "torch"


def greedy_policy(
    network: NetworkSpec, snapshot: Snapshot, trajectories: int, seed: int = 0
) -> NetworkPolicy:
    policy = make_policy(network, cpu_backend(network), "cpu", trajectories, seed)
    policy.load(snapshot.greedy())
    return policy


def make_backend(config: Config, network: NetworkSpec, plan: Plan, cores: Cores) -> Backend:
    if plan.backend == "compiled":
        assert network.algorithm.compiled_backend
        backend: Backend = resolve_name(network.algorithm.compiled_backend)(network, config, cores)
        return backend
    graphs = plan.cuda_graphs and plan.device.startswith("cuda")
    if network.is_off_policy:
        from outpace.algorithms.off_policy_torch import OffPolicyTorchBackend

        model = resolve_name(network.algorithm.learning)(network, plan.device, config.seed)
        return OffPolicyTorchBackend(model, config.target_rate, cores, graphs)
    from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend

    return OnPolicyTorchBackend(network, config, plan.device, cores, graphs, plan.mixed_precision)


def make_learner(
    config: Config, network: NetworkSpec, backend: Backend, cores: Cores, replay: Replay | None
) -> Learner:
    """Build a learner around a back end. `replay` is None for an on-policy algorithm."""
    normalizer = Normalizer.unknown(network.spec, config.normalize)
    if replay is not None:
        return OffPolicyLearner(config, cast(OffPolicyBackend, backend), replay, normalizer, cores)
    update = resolve_name(network.algorithm.learning)
    return OnPolicyLearner(update, config, cast(OnPolicyBackend, backend), normalizer)


def learner_for_timing(
    config: Config, network: NetworkSpec, backend: Backend, rollout: Rollout, passes: int = 1
) -> Learner:
    """A learner that has observed the rollout.

    Its next `step` runs `passes` epochs if it is on-policy, and else `passes` gradient steps.
    """
    ratio = (passes + 0.5) / len(rollout.steps())
    config = replace(config, epochs=passes, update_ratio=ratio, learning_starts=0)
    config = replace(config, final_entropy=None, final_clip=None)
    replay = Replay(network.spec, rollout.size) if network.is_off_policy else None
    learner = make_learner(config, network, backend, Cores(1, 1), replay)
    learner.observe(rollout)
    return learner


def warm_up_policy(policy: Policy, snapshot: Snapshot) -> None:
    """Compile or load the policy's kernels now, so that no simulator waits in mid-episode."""
    policy.load(snapshot)
    policy.act(Rollout(snapshot.normalizer.spec, 1, policy.rnn_size), 0, 0)


def warm_up_backend(config: Config, network: NetworkSpec, backend: Backend, will_lag: bool) -> None:
    """Run one update on a dummy step, and put the weights back."""
    rollout = Rollout(network.spec, 2, network.rnn_size)
    rollout.size = 2
    rollout["successor"][:] = 1, NO_ROW
    rollout["version"][:] = -1 if will_lag or config.kept_rollouts > 1 else 0  # One more kernel.
    weights = backend.weights()
    learner_for_timing(config, network, backend, rollout).step(0.0)
    backend.restore(weights, None)


@contextmanager
def tuned_libraries(plan: Plan, deterministic: bool) -> Iterator[Cores]:
    """Set the thread counts and switches of BLAS and PyTorch, and restore them afterwards."""
    cores, backends = usable_cores(), {plan.backend, plan.act_backend}
    with ExitStack() as stack:
        if "compiled" in backends:
            import scipy.linalg.cython_blas  # noqa: F401  A library must be loaded to be limited.

            # These matrices are too small to split between threads.
            stack.enter_context(threadpool_limits(1, "blas"))
        if "torch" in backends:
            torch_threads = stack.enter_context(_tuned_torch(plan, deterministic))
            if plan.backend == "torch":
                cores = min(cores, torch_threads)
        yield Cores(cores, min(cores, plan.learn_threads), is_tuned=not deterministic)


@contextmanager
def _tuned_torch(plan: Plan, deterministic: bool) -> Iterator[int]:
    """It yields the number of threads that the user allows PyTorch."""
    import torch

    threads, uses_gpu = torch.get_num_threads(), {plan.device, plan.act_device} != {"cpu"}
    must_switch = deterministic and uses_gpu and not torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(min(threads, plan.act_threads))
    if must_switch:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with keeping_freed_memory():
            yield threads
    finally:
        torch.set_num_threads(threads)
        if must_switch:
            torch.use_deterministic_algorithms(False)
