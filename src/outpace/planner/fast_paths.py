"""Turn on CUDA graphs and bfloat16 only after they have matched plain PyTorch on this device."""

from __future__ import annotations

import logging
import math
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from outpace.algorithms import factory
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.planner.synthetic import perturbed_snapshot, synthetic_collector
from outpace.utils.jit import Array
from outpace.utils.threads import Cores

_TRAJECTORIES = 7  # Not a size that has a graph, so that padding is tested.
# Relative errors. Convolutions round to ten bits even on the plain path, and bfloat16 to seven.
_MLP_TOLERANCE, _CNN_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-3, 0.03, 0.1
_WORTHWHILE_TIME_SHARE = 0.9

log = logging.getLogger("outpace")


class _UpdateResult(NamedTuple):
    gradients: dict[str, Array]
    weight_changes: Array
    seconds: float


def with_fast_paths(plan: Plan, config: Config, network: NetworkSpec) -> Plan:
    """The plan with the fast paths that work.

    A user's encoder gets none, because a graph would freeze whatever it decides in Python. Nor does
    a GRU, because its sequences change shape from one minibatch to the next.
    """
    plain = replace(plan, cuda_graphs=False, mixed_precision=False)
    on_cuda = [name for name in (plan.device, plan.act_device) if name.startswith("cuda")]
    if not on_cuda or network.encoder is not None or network.rnn_size:
        if config.mixed_precision:
            log.warning("mixed_precision needs the built-in CNN on CUDA, and no GRU, so it is off.")
        return plain
    with factory.tuned_libraries(plan, config.deterministic):  # They choose the kernels.
        return _with_verified_paths(
            plan, replace(plain, device=on_cuda[0], backend="torch"), config, network
        )


def _with_verified_paths(plan: Plan, trial: Plan, config: Config, network: NetworkSpec) -> Plan:
    tolerance = _MLP_TOLERANCE if network.is_plain else _CNN_TOLERANCE
    with closing(factory.make_backend(config, network, trial, Cores(1, 1))) as backend:
        snapshot = perturbed_snapshot(backend.weights(), network, config.normalize)
    # Two uneven minibatches, so that padding is tested there too.
    rollout = _collect(trial, network, snapshot, config.minibatch * 3 // 2 + 1)
    expected = _run_update(trial, config, network, snapshot, rollout)

    def seconds_if_alike(name: str, fast: Plan, tolerance: float) -> float | None:
        try:
            found = _run_update(fast, config, network, snapshot, rollout)
            acted = _collect(fast, network, snapshot, _TRAJECTORIES)
        except RuntimeError as error:  # A driver or a library that cannot do it.
            log.warning("%s failed here, so it is off: %s", name, str(error).splitlines()[0])
            return None
        if _learns_alike(found, expected, tolerance) and _acts_alike(acted, rollout, tolerance):
            return found.seconds
        log.warning("%s gave other results than the plain path here, so it is off.", name)
        return None

    graphed = seconds_if_alike("A CUDA graph", replace(trial, cuda_graphs=True), tolerance)
    trial = replace(trial, cuda_graphs=graphed is not None)
    wanted, is_mixed = config.mixed_precision, False
    can_mix = plan.device.startswith("cuda") and bool(network.spec.images) and _has_bfloat16(trial)
    can_mix &= not network.is_off_policy
    if can_mix and (wanted or (wanted is None and not config.deterministic)):
        mixed = seconds_if_alike(
            "bfloat16", replace(trial, mixed_precision=True), _BFLOAT16_TOLERANCE
        )
        limit = math.inf if wanted else _WORTHWHILE_TIME_SHARE * (graphed or expected.seconds)
        is_mixed = mixed is not None and mixed < limit
    elif wanted:
        log.warning(
            "mixed_precision needs an on-policy algorithm, a CNN and a GPU with bfloat16, "
            "so it is off."
        )
    return replace(plan, cuda_graphs=trial.cuda_graphs, mixed_precision=is_mixed)


def _collect(plan: Plan, network: NetworkSpec, snapshot: Snapshot, steps: int) -> Rollout:
    policy = factory.make_policy(
        network, "torch", plan.device, 2 * _TRAJECTORIES, 0, plan.cuda_graphs
    )
    policy.load(snapshot)
    return synthetic_collector(network.spec, policy, _TRAJECTORIES, steps).collect(steps)


def _acts_alike(found: Rollout, expected: Rollout, tolerance: float) -> bool:
    pairs = (found["log_prob"], expected["log_prob"]), (found.actions, expected.actions)
    return all(
        _relative_error(ours[:_TRAJECTORIES], theirs[:_TRAJECTORIES]) < tolerance
        for ours, theirs in pairs
    )


def _run_update(
    plan: Plan, config: Config, network: NetworkSpec, snapshot: Snapshot, rollout: Rollout
) -> _UpdateResult:
    # The rate is so low that the second gradient does not inherit the first one's rounding.
    config = replace(config, learning_rate=1e-6)
    with closing(factory.make_backend(config, network, plan, Cores(1, 1))) as backend:
        learner = factory.learner_for_timing(
            config, network, backend, rollout, 2 if network.is_off_policy else 1
        )
        learner.restore(snapshot, None)
        learner.step(1.0)
        gradients = {k: v for k, v in learner.state().items() if k.startswith("mean.")}
        weights = learner.snapshot().weights
        weight_changes = [
            np.abs(weights[name] - was).mean() for name, was in snapshot.weights.items()
        ]
        longer = factory.learner_for_timing(config, network, backend, rollout, 8)
        longer.restore(snapshot, None)
        began = perf_counter()
        longer.step(1.0)
        return _UpdateResult(gradients, np.array(weight_changes), perf_counter() - began)


def _learns_alike(found: _UpdateResult, expected: _UpdateResult, tolerance: float) -> bool:
    errors = [
        _relative_error(found.gradients[name], wanted)
        for name, wanted in expected.gradients.items()
    ]
    log.debug("A fast path is off by %.2g in its gradients.", np.max(errors))
    return bool(
        np.max(errors) < tolerance
        and _relative_error(found.weight_changes, expected.weight_changes) < _BFLOAT16_TOLERANCE
    )


def _relative_error(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-12))


def _has_bfloat16(plan: Plan) -> bool:
    import torch

    return torch.cuda.get_device_capability(plan.device)[0] >= 8
