"""`act_batch` and `probabilities`."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, iterate

import outpace
from games import Nim
from numbered_envs import Numbered
from outpace import UsageError


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: gymnasium.make("Pendulum-v1"), {}),
        (lambda: gymnasium.make("Pendulum-v1"), {"frame_stack": 3, "action_delay": 1}),
        (lambda: gymnasium.make("Pendulum-v1"), {"recurrent": True}),
        (lambda: gymnasium.make("Pendulum-v1"), {"algo": "sac", "learning_starts": 0}),
        (lambda: Numbered(camera=True), {"frame_stack": 2}),
    ],
)
def test_each_row_of_a_batch_acts_as_a_policy_of_its_own_would(train, make, settings):
    policy = outpace.load(train(make, steps=128, **settings), sample=False)
    singles, space = [copy.copy(policy) for _ in range(3)], batch_space(make().observation_space, 3)
    space.seed(0)
    for step in range(7):
        if step == 4:
            policy.reset([False, True, False])
            singles[1].reset()
        batch = space.sample()
        each = [one.act(obs) for one, obs in zip(singles, iterate(space, batch), strict=True)]
        np.testing.assert_allclose(policy.act_batch(batch), each, atol=1e-5)


def test_a_batch_of_the_wrong_shape_is_explained(train):
    policy = outpace.load(train("CartPole-v1", steps=64, frame_stack=2))
    with pytest.raises(UsageError, match=r"shape \(rows, 4\)"):
        policy.act_batch(np.zeros(4))
    with pytest.raises(UsageError, match="a row for each of the 3"):
        policy.act_batch(np.zeros((3, 4)), masks=[[1, 0]])
    with pytest.raises(UsageError, match="Call reset"):
        policy.act_batch(np.zeros((5, 4)))
    policy.reset()
    assert policy.act_batch(np.zeros((2, 4)), masks=[[1, 0], [0, 1]]).tolist() == [0, 1]


@pytest.mark.parametrize("algo", ["ppo", "sac", "rainbow"])
def test_probabilities_are_how_often_sampling_chooses(train, algo):
    settings = {} if algo == "ppo" else {"learning_starts": 0}
    policy = outpace.load(train("Acrobot-v1", steps=300, algo=algo, learning_rate=0.01, **settings))
    obs = np.float32([1, 0, 1, 0, 2, -3])
    for mask in ([1, 1, 1], [1, 0, 1]):
        actions = policy.act_batch(np.tile(obs, (4000, 1)), [mask] * 4000, sample=True)
        chances = policy.probabilities(obs, mask=mask)
        np.testing.assert_allclose(chances, np.bincount(actions, minlength=3) / 4000, atol=0.03)
        assert chances.argmax() == policy.act(obs, mask=mask, sample=False)
    assert chances[1] == 0


def test_probabilities_change_no_memory_and_need_discrete_actions(train):
    run = train("CartPole-v1", steps=128, recurrent=True)
    asked, plain = outpace.load(run), outpace.load(run)
    for obs in np.random.default_rng(0).normal(0, 0.1, (4, 4)):
        before = asked.probabilities(obs)
        asked.act(obs), plain.act(obs)
        np.testing.assert_allclose(
            [asked.probabilities(obs), plain.probabilities(obs)], [before] * 2
        )
    with pytest.raises(UsageError, match="no discrete actions"):
        outpace.load(train("Pendulum-v1", steps=64)).probabilities([1, 0, 0])


def test_a_batch_reads_the_masks_in_its_observations(train):
    env, policy = Nim(), outpace.load(train(Nim, steps=200))
    space = batch_space(env.observation_space(env.possible_agents[0]), 3)
    batch = space.sample() | {"action_mask": np.eye(3, dtype=np.int8)}
    assert policy.act_batch(batch, sample=True).tolist() == [0, 1, 2]
