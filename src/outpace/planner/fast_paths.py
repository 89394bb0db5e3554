"""Use a GPU's fast paths only after they have matched the plain ones, on this very device."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from outpace import backends
from outpace.config.schema import Config
from outpace.jit import Array
from outpace.machine import Cores
from outpace.plan import Plan
from outpace.planner.rehearsal import collector_of_noise, stirred
from outpace.policies.contract import Network, Snapshot
from outpace.rollout import Rollout

_STREAMS = 7  # Not a size that has a graph, so that padding is tried.
# Relative errors. Convolutions round to ten bits even on the plain path, and bfloat16 to seven.
_EXACT, _CONVOLVED, _MIXED = 1e-3, 0.03, 0.1
_WORTHWHILE = 0.9

log = logging.getLogger("outpace")


class _Update(NamedTuple):
    gradients: dict[str, Array]
    moves: Array
    seconds: float


def with_fast_paths(plan: Plan, config: Config, network: Network) -> Plan:
    """A user's encoder gets none: a graph would freeze whatever it decides in Python."""
    plain = replace(plan, cuda_graphs=False, mixed_precision=False)
    on_cuda = [name for name in (plan.device, plan.act_device) if name.startswith("cuda")]
    if not on_cuda or network.encoder is not None:
        if config.mixed_precision:
            log.warning("mixed_precision serves the built-in CNN on a CUDA device, so it is off.")
        return plain
    trial = replace(plain, device=on_cuda[0], backend="torch")
    tolerance = _CONVOLVED if network.spec.images else _EXACT
    snapshot, rollout, acts_alike = _acted(trial, config, network, tolerance)

    def updated(cuda_graphs: bool = False, mixed_precision: bool = False) -> _Update:
        fast = replace(trial, cuda_graphs=cuda_graphs, mixed_precision=mixed_precision)
        return _updated(fast, config, network, snapshot, rollout)

    expected = best = updated()
    graphs = acts_alike and _matches(graphed := updated(cuda_graphs=True), expected, tolerance)
    if graphs:
        best = graphed
    else:
        log.warning("CUDA graphs gave other results than plain calls here, so they are off.")
    wanted = config.mixed_precision
    can_mix = plan.device.startswith("cuda") and bool(network.spec.images) and _has_bfloat16(trial)
    mixed = False
    if can_mix and (wanted or (wanted is None and not config.deterministic)):
        found = updated(cuda_graphs=graphs, mixed_precision=True)
        is_faster = found.seconds < _WORTHWHILE * best.seconds
        mixed = _matches(found, expected, _MIXED) and (wanted or is_faster)
    if wanted and not mixed:
        log.warning(
            "mixed_precision is off: it needs a CNN, and a GPU on which it matches float32."
        )
    return replace(plan, cuda_graphs=graphs, mixed_precision=mixed)


def _acted(
    plan: Plan, config: Config, network: Network, tolerance: float
) -> tuple[Snapshot, Rollout, bool]:
    """Weights, a rollout of two uneven minibatches, and whether a graph chose the same actions."""
    with closing(backends.make_backend(config, network, plan, Cores(1, 1))) as backend:
        snapshot = stirred(backends.make_learner(config, network, backend).snapshot())
    steps, rollouts = config.minibatch * 3 // 2 + 1, []
    for graphs in (True, False):
        policy = backends.make_policy(network, "torch", plan.device, 2 * _STREAMS, 0, graphs)
        policy.load(snapshot)
        collector = collector_of_noise(network.spec, policy, _STREAMS, steps)
        rollouts.append(collector.collect(_STREAMS if graphs else steps))
    found, expected = (rollout["log_prob"][:_STREAMS] for rollout in rollouts)
    actions = [rollout.actions[:_STREAMS] for rollout in rollouts]
    return snapshot, rollouts[1], max(_error(found, expected), _error(*actions)) < tolerance


def _updated(
    plan: Plan, config: Config, network: Network, snapshot: Snapshot, rollout: Rollout
) -> _Update:
    # The rate is so low that the second gradient does not inherit the first one's rounding.
    config = replace(config, epochs=1, learning_rate=1e-6)
    with closing(backends.make_backend(config, network, plan, Cores(1, 1))) as backend:
        learner = backends.make_learner(config, network, backend)
        learner.restore(snapshot, None)
        learner.observe(rollout)
        learner.step(1.0)
        gradients = {k: v for k, v in learner.state().items() if k.startswith("mean.")}
        weights = learner.snapshot().weights
        moves = [np.abs(weights[name] - was).mean() for name, was in snapshot.weights.items()]
        longer = backends.make_learner(replace(config, epochs=8), network, backend)
        longer.restore(snapshot, None)
        longer.observe(rollout)
        began = perf_counter()
        longer.step(1.0)
        return _Update(gradients, np.array(moves), perf_counter() - began)


def _matches(found: _Update, expected: _Update, tolerance: float) -> bool:
    errors = [_error(found.gradients[name], wanted) for name, wanted in expected.gradients.items()]
    log.debug("A fast path is off by %.2g in its gradients.", np.max(errors))
    return bool(np.max(errors) < tolerance and _error(found.moves, expected.moves) < _MIXED)


def _error(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-12))


def _has_bfloat16(plan: Plan) -> bool:
    import torch

    return torch.cuda.get_device_capability(plan.device)[0] >= 8
