"""The benchmark's envs are valid, and a stated return separates skill from luck."""

import cmath
import math
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import outpace
from benchmarks.workloads import WORKLOADS, Arena, Bandit, Camera, Target
from benchmarks.workloads.bandit import InteriorBandit


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_matches_its_spaces_and_is_deterministic_for_a_seed(name):
    with closing(WORKLOADS[name].make()) as env:
        env.action_space.seed(0)
        action, rewards = env.action_space.sample(), []
        for _ in range(2):
            assert env.observation_space.contains(env.reset(seed=1)[0])
            observation, reward, *_ = env.step(action)
            assert env.observation_space.contains(observation)
            rewards.append(reward)
    assert rewards[0] == rewards[1]


def roll_to_the_target(env, obs):
    return np.clip(obs[[0, 2]] - obs[[3, 5]] - 0.5 * obs[6:], -1, 1)


def walk_to_the_food(env, obs):
    bearing = cmath.phase((env.food - env.position) / env.heading)
    return [int(abs(bearing) < math.pi / 4), 0 if abs(bearing) < 0.15 else 1 if bearing > 0 else 2]


def follow_the_line(env, obs):
    road = np.flatnonzero(obs["camera"][-1, :, 1] != 150)
    return np.clip([(road.mean() - 47.5) / 6, 1], -1, 1)


@pytest.mark.parametrize(
    ("name", "make", "script"),
    [
        ("target", Target, roll_to_the_target),
        ("arena", Arena, walk_to_the_food),
        ("camera", partial(Camera, tick_seconds=0), follow_the_line),
    ],
)
def test_a_script_reaches_the_stated_return_and_random_actions_get_nowhere_near(name, make, script):
    def mean_return(choose):
        total = 0.0
        for seed in range(20):
            obs, done = env.reset(seed=seed)[0], False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(choose(env, obs))
                total, done = total + reward, terminated or truncated
        return total / 20

    with closing(make()) as env:
        env.action_space.seed(0)
        assert mean_return(script) > WORKLOADS[name].goal
        assert mean_return(lambda *_: env.action_space.sample()) < 0.6 * WORKLOADS[name].goal


@pytest.mark.parametrize(
    ("make", "steps", "share"),
    [(partial(Bandit, -50, 10), 25_000, 0.95), (InteriorBandit, 15_000, 0.6)],
)
def test_the_defaults_learn_a_thousand_actions_at_once(train, make, steps, share):
    env, policy = make(), outpace.load(train(make, steps=steps, plan="auto"))
    assert env.share_of_best(policy.act(env.reset()[0])) >= share
