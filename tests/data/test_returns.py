import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outpace.data.returns import advantages, v_trace
from outpace.data.rollout import NO_ROW, ROW


def chain(rewards, terminated=False):
    table = np.zeros(len(rewards) + 1, ROW)
    table["reward"][:-1] = rewards
    table["successor"] = [*range(1, len(table)), NO_ROW]
    table["terminated"][-2] = terminated
    return table


@pytest.mark.parametrize(("terminated", "bootstrap"), [(False, 0.5**3 * 8), (True, 0)])
def test_lambda_one_is_the_discounted_return_and_only_termination_drops_the_bootstrap(
    terminated, bootstrap
):
    values = np.array([3.0, -7, 2, 8])
    found = advantages(chain([1, 2, 4], terminated), values, 0.5, 1.0, math.inf)
    assert found[0] == pytest.approx(1 + 0.5 * 2 + 0.25 * 4 + bootstrap - 3)
    assert found[-1] == 0


def test_lambda_zero_is_the_one_step_error():
    found = advantages(chain([1, 2]), np.array([3.0, 4, 10]), 0.5, 0.0, math.inf)
    assert found.tolist() == [1 + 2 - 3, 2 + 5 - 4, 0]


def test_rewards_are_clipped_on_both_sides():
    assert advantages(chain([9, -9]), np.zeros(3), 0.0, 0.0, 2.0).tolist() == [2, -2, 0]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(0, 1000))
def test_a_ragged_interleaved_rollout_has_the_advantages_of_its_trajectories_taken_alone(
    lengths, seed
):
    rng, gamma, gae_lambda = np.random.default_rng(seed), 0.9, 0.7
    owners = rng.permutation(np.repeat(range(len(lengths)), np.add(lengths, 1)))
    table = np.frombuffer(rng.bytes((len(owners) + 5) * ROW.itemsize), ROW).copy()  # Garbage.
    values, expected = rng.normal(size=len(owners)), np.zeros(len(owners))
    for trajectory, length in enumerate(lengths):
        rows = np.flatnonzero(owners == trajectory)
        rewards, terminated = rng.normal(size=length), rng.random() < 0.5
        table["successor"][rows] = [*rows[1:], NO_ROW]
        table["reward"][rows[:-1]] = rewards
        table["terminated"][rows[:-1]] = [False] * (length - 1) + [terminated]
        following = values[rows[1:]] * ~table["terminated"][rows[:-1]]
        errors = rewards + gamma * following - values[rows[:-1]]
        for t in range(length):
            expected[rows[t]] = errors[t:] @ (gamma * gae_lambda) ** np.arange(length - t)
    assert advantages(table, values, gamma, gae_lambda, math.inf) == pytest.approx(expected)


def test_v_trace_is_the_sum_that_defines_it():
    rng, gamma, trace = np.random.default_rng(0), 0.9, 0.8
    rewards, values, ratio = rng.normal(size=6), rng.normal(size=7), rng.random(7)
    targets, advantage = v_trace(chain(rewards), values, ratio, gamma, trace, math.inf)
    errors = ratio[:-1] * (rewards + gamma * values[1:] - values[:-1])
    for s in range(7):
        terms = (np.prod(gamma * trace * ratio[s:t]) * errors[t] for t in range(s, 6))
        assert targets[s] == pytest.approx(values[s] + sum(terms))
    following = trace * targets[1:] + (1 - trace) * values[1:]
    assert advantage[:-1] == pytest.approx(rewards + gamma * following - values[:-1])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.sampled_from([1.0, 0.7]))
def test_v_trace_of_a_ragged_rollout_is_that_of_its_trajectories_taken_alone(lengths, trace):
    rng = np.random.default_rng(lengths)
    owners = rng.permutation(np.repeat(range(len(lengths)), np.add(lengths, 1)))
    table = np.frombuffer(rng.bytes((len(owners) + 5) * ROW.itemsize), ROW).copy()  # Garbage.
    values, ratio, expected = rng.normal(size=len(owners)), rng.random(len(owners)), {}
    for trajectory, length in enumerate(lengths):
        rows, dense = (
            np.flatnonzero(owners == trajectory),
            chain(rng.normal(size=length), trajectory % 2),
        )
        table["successor"][rows] = [*rows[1:], NO_ROW]
        for column in ("reward", "terminated"):
            table[column][rows[:-1]] = dense[column][:-1]
        alone = v_trace(dense, values[rows], ratio[rows], 0.9, trace, math.inf)[0]
        expected |= zip(rows, alone, strict=True)
        ratio[rows[-1]] = np.nan
    ragged = v_trace(table, values, ratio, 0.9, trace, math.inf)[0]
    assert ragged == pytest.approx([expected[row] for row in range(len(owners))])
    targets, _ = v_trace(table, values, np.ones(len(owners)), 0.9, trace, math.inf)
    assert targets == pytest.approx(values + advantages(table, values, 0.9, trace, math.inf))


def test_v_trace_finds_the_value_of_the_current_policy_from_another_policys_steps():
    """Action a always pays a. Clipped ratios bias the answer by a known amount."""
    acting, current, gamma = np.array([0.5, 0.5]), np.array([0.2, 0.8]), 0.5
    actions = np.random.default_rng(0).integers(2, size=100_000)
    ratio, value = np.append(np.minimum(current / acting, 1)[actions], 0), 0.0
    for _ in range(20):
        values = np.full(len(ratio), value)
        value = v_trace(chain(actions), values, ratio, gamma, 1.0, math.inf)[0].mean()
    clipped = np.minimum(acting, current)
    assert value == pytest.approx(clipped[1] / clipped.sum() / (1 - gamma), rel=0.01)
