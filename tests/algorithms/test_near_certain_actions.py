"""PPO keeps a policy that has solved its task, though it no longer tries other actions."""

import math
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from backends import any_device, assert_close
from envs import Anything, Quiz, stripes
from helpers import PPO_SETTINGS, collector_for, open_pool, random_snapshot
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.algorithms.on_policy_backend import Batch
from outpace.algorithms.on_policy_compiled import CompiledBackend
from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend
from outpace.algorithms.ppo import ppo
from outpace.nn.policy import NetworkSpec
from outpace.utils.threads import Cores

CHOICE, CONTINUOUS = Discrete(2), Box(-1, 1, (1,))


def played(action_space):
    """A network, a snapshot of it whose weights are all zero, and a rollout."""
    pool = open_pool(lambda: Anything(action_space=action_space))
    network = NetworkSpec(pool.spec, (8,))
    snapshot = random_snapshot(network)
    for weights in snapshot.weights.values():
        weights[:] = 0
    return network, snapshot, collector_for(pool).collect(64)


@any_device
@pytest.mark.parametrize(
    ("action_space", "before", "now", "penalty"),
    [
        (CHOICE, 0.99, 0.5, math.log(0.95 * 0.99 / 0.5)),
        (CHOICE, 0.96, 0.9, math.log(0.95 * 0.96 / 0.9)),
        (CHOICE, 0.99, 0.95, 0),
        (CHOICE, 0.94, 0.5, 0),
        (CONTINUOUS, 0.99, 0.5, 0),
    ],
)
def test_a_near_certain_choice_that_loses_over_a_twentieth_is_pulled_back(
    action_space, before, now, penalty, device
):
    network, snapshot, rollout = played(action_space)
    rollout.actions[:] = 0
    if action_space is CHOICE:
        snapshot.weights["actor.1.bias"][:] = np.log([now, 1 - now])
    else:
        snapshot.weights["log_std"][:] = -math.log(now * math.sqrt(2 * math.pi))
    rows, ones = rollout.steps(), np.ones(rollout.size)
    edges = np.array([0, len(rows)])
    batch = Batch(rows[None], edges, math.log(before) * ones, 0 * ones, 0 * ones, ones)
    config, found = replace(PPO_SETTINGS, entropy=0.0), []
    for backend in (
        CompiledBackend(network, config, Cores(1, 1)),
        OnPolicyTorchBackend(network, config, device, Cores(1, 1)),
    ):
        backend.restore(snapshot.weights, None)
        backend.load_rollout(rollout, snapshot.normalizer)
        metrics = backend.fit(batch, ppo.PPO_LOSS, 0.01)
        assert metrics["policy_loss"] == pytest.approx(penalty, abs=1e-5)
        assert metrics["actor_grad_norm"] == pytest.approx(
            math.sqrt(2) * (1 - now) if penalty else 0, abs=1e-5
        )
        found.append(backend.weights())
        moved = found[-1]["actor.1.bias"][0] - snapshot.weights["actor.1.bias"][0]
        assert moved == pytest.approx(0.01 if penalty else 0, abs=1e-4)
    assert_close(*found, 1e-4)


def advantages_for(rewards, chances, monkeypatch, action_space=CHOICE, normalize=True):
    """What PPO learns from, for 64 one-step episodes and a critic that expects nothing."""
    network, snapshot, rollout = played(action_space)
    # So many earlier returns, with a standard deviation of 1, that this rollout changes nothing.
    earlier = np.resize([-1.0, 1.0], 10**6)
    normalizer = snapshot.normalizer.with_returns(earlier, np.arange(len(earlier)))
    snapshot = replace(snapshot, normalizer=replace(normalizer, enabled=normalize))
    rows = rollout.steps()
    rollout["reward"][rows], rollout["terminated"][rows] = rewards, True
    rollout["log_prob"][rows] = np.log(chances)

    backend, batches = CompiledBackend(network, PPO_SETTINGS, Cores(1, 1)), []
    monkeypatch.setattr(backend, "fit", lambda batch, *rest: batches.append(batch) or {})
    learner = OnPolicyLearner(ppo.update, PPO_SETTINGS, backend, snapshot.normalizer)
    learner.restore(snapshot, None)
    learner.observe(rollout)
    learner.step(1.0)
    return batches[0].advantage[rows]


@pytest.mark.parametrize(
    ("action_space", "spread", "normalize", "expected"),
    [
        (CHOICE, 0.01, True, 0.04),
        (CHOICE, 0.3, True, 1),
        (CHOICE, 0.01, False, 1),  # Nothing then says what a small advantage is.
        (CONTINUOUS, 0.01, True, 1),
    ],
)
def test_small_advantages_stay_small_only_for_near_certain_choices(
    action_space, spread, normalize, expected, monkeypatch
):
    signs, chances = np.resize([-1, 1], 64), np.resize([0.96, 0.96, 0.94, 0.94], 64)
    found = advantages_for(spread * signs, chances, monkeypatch, action_space, normalize)
    assert found == pytest.approx(signs * np.where(chances > 0.95, expected, 1), rel=1e-3)


def test_a_rare_large_advantage_of_a_near_certain_choice_counts_in_full(monkeypatch):
    found = advantages_for(-np.eye(64)[0], np.full(64, 0.99), monkeypatch)
    assert found[0] == pytest.approx(-math.sqrt(63), rel=1e-3)


@pytest.mark.integration
def test_a_solved_task_stays_solved(train):
    def make():
        rng = np.random.default_rng(0)
        return Quiz(Box(0, 255, (48, 48, 3), np.uint8), lambda bit: stripes(bit, rng, 48))

    returns = []
    train(
        make,
        steps=30_000,
        envs=8,
        deterministic=True,
        callback=lambda update: returns.append(update.metrics["mean_return"]),
    )
    assert min(returns[10:]) > 0.9
