import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from envs import Anything
from helpers import collector_for, open_pool
from outpace.data.recent_rollouts import RecentRollouts
from outpace.data.returns import advantages


def returns_and_inputs(rollout):
    """These follow a rollout's links forward and back."""
    returns = advantages(rollout.table, np.zeros(rollout.size), 0.9, 1.0, math.inf)
    frames = rollout.frames(np.arange(rollout.size))
    return np.column_stack([returns, rollout.observations.vector[frames].reshape(rollout.size, -1)])


@settings(max_examples=15)
@given(st.integers(1, 4), st.lists(st.integers(1, 60), min_size=1, max_size=7))
def test_joined_rollouts_mean_what_they_meant_alone(count, sizes):
    collector = collector_for(open_pool(Anything, 3, frame_stack=2))
    recent, alone = RecentRollouts(count), []
    for size in sizes:
        rollout = collector.collect(size)
        alone = [returns_and_inputs(rollout), *alone][:count]
        assert np.array_equal(returns_and_inputs(recent.add(rollout)), np.concatenate(alone))
        assert np.bincount(recent.ages()).tolist() == [len(each) for each in alone]
