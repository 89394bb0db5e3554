import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outpace.returns import advantages
from outpace.rollout import NO_ROW, ROW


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
def test_a_ragged_interleaved_rollout_has_the_advantages_of_its_streams_taken_alone(lengths, seed):
    rng, gamma, gae_lambda = np.random.default_rng(seed), 0.9, 0.7
    owners = rng.permutation(np.repeat(range(len(lengths)), np.add(lengths, 1)))
    table = np.frombuffer(rng.bytes((len(owners) + 5) * ROW.itemsize), ROW).copy()  # Garbage.
    values, expected = rng.normal(size=len(owners)), np.zeros(len(owners))
    for stream, length in enumerate(lengths):
        rows = np.flatnonzero(owners == stream)
        rewards, terminated = rng.normal(size=length), rng.random() < 0.5
        table["successor"][rows] = [*rows[1:], NO_ROW]
        table["reward"][rows[:-1]] = rewards
        table["terminated"][rows[:-1]] = [False] * (length - 1) + [terminated]
        following = values[rows[1:]] * ~table["terminated"][rows[:-1]]
        errors = rewards + gamma * following - values[rows[:-1]]
        for t in range(length):
            expected[rows[t]] = errors[t:] @ (gamma * gae_lambda) ** np.arange(length - t)
    assert advantages(table, values, gamma, gae_lambda, math.inf) == pytest.approx(expected)
