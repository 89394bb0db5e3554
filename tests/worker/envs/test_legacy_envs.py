"""Envs that were written for any version of the gym API, and envs that mishandle their seeds."""

import random
from dataclasses import InitVar, dataclass
from types import SimpleNamespace

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import outpace
from envs import Anything, Endless
from helpers import collector_for, open_pool


class Legacy(gym.Env):
    """An endless task with its own time limit, in the gym API of 2018."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        self.steps = 0
        return self.rng.rand(2)

    def step(self, action):
        self.steps += 1
        info = {"TimeLimit.truncated": True} if self.steps == 5 else {}
        return self.rng.rand(2), np.array([1.0]), self.steps == 5, info

    def render(self, mode="human"):
        return mode


class HalfPorted(Legacy):
    def reset(self, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        return super().reset(), {}


class TakesAnyKeyword(Legacy):
    def reset(self, **kwargs):
        return super().reset()


class NoDefaults(Endless):
    def reset(self, seed, options):
        return super().reset(seed=seed)


class OldWrapper:
    def __init__(self):
        self.env = self.unwrapped = Legacy()

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)


gym.register("OldRegistry-v0", entry_point=Legacy)
gymnasium.register("OldInNewRegistry-v0", entry_point=Legacy, max_episode_steps=100)


@pytest.mark.parametrize(
    "env", [Legacy, HalfPorted, OldWrapper, "OldRegistry-v0", "OldInNewRegistry-v0"]
)
def test_the_time_limit_of_a_legacy_env_is_a_truncation(env):
    pool = open_pool(env)
    collector = collector_for(pool)
    rollout = collector.collect(10)
    assert (rollout["terminated"].sum(), rollout["truncated"].sum()) == (0, 2)
    assert [(episode.reward, episode.info) for episode in collector.take_episodes()] == [
        (5, {})
    ] * 2
    assert pool.call("render", mode="rgb_array") == ["rgb_array"]


def test_a_legacy_env_learns_the_value_beyond_its_time_limit(train):
    run = train(Legacy, steps=20_000, gamma=0.8)
    assert outpace.load(run).value([0.5, 0.5]) == pytest.approx(5, rel=0.02)


@dataclass
class EntryOfGym23:
    id_requested: InitVar[str]
    entry_point: type
    max_episode_steps: int
    kwargs: dict


class WithArguments(Legacy):
    def __init__(self, pay, tax=0):
        super().__init__()
        self.net = pay - tax


@pytest.mark.parametrize(
    "entry",
    [
        SimpleNamespace(
            entry_point=WithArguments, max_episode_steps=2, _kwargs={"pay": 5}
        ),  # Gym 0.21.
        EntryOfGym23("Paid-v0", WithArguments, 2, {"pay": 5}),
    ],
)
def test_the_ids_of_gym_before_0_24_are_made_with_their_arguments(entry, monkeypatch):
    registry = SimpleNamespace(env_specs={"Paid-v0": entry})
    monkeypatch.setattr(gym.envs.registration, "registry", registry)
    pool = open_pool("Paid-v0", args={"tax": 1})
    assert pool.call("net") == [4]
    assert pool.call("spec")[0].kwargs == {"pay": 5, "tax": 1}


def test_done_without_the_time_limit_key_is_a_termination():
    class Ends(Legacy):
        def step(self, action):
            return *super().step(action)[:3], None

    rollout = collector_for(open_pool(Ends)).collect(10)
    assert (rollout["terminated"].sum(), rollout["truncated"].sum()) == (2, 0)


@pytest.mark.parametrize("with_info", [False, True])
def test_a_pair_that_ends_in_a_dict_is_not_mistaken_for_observation_and_info(with_info):
    env, observation = Anything(Tuple((Discrete(9), Dict(a=Discrete(9))))), (4, {"a": 7})
    env.reset = lambda: (observation, {}) if with_info else observation
    pool = open_pool(env)
    pool.reset(0)
    assert pool.slots.current.vector.tolist() == [[4, 7]]


class UsesGlobalGenerators(Endless):
    """Ignores its seed, and uses the global generators when it is made and reset."""

    def __init__(self):
        super().__init__()
        self.observation_space, self.layout = Box(0, 1, (3,)), np.random.rand()

    def reset(self, seed=None, options=None):
        return np.array([self.layout, np.random.rand(), random.random()]), {}


class IgnoresItsSeed(Endless):
    def reset(self, seed=None, options=None):
        return np.array([self.np_random.random(), self.observation_space.sample()[0]]), {}


@pytest.mark.parametrize(
    "env",
    [
        Endless,
        Legacy,
        HalfPorted,
        OldWrapper,
        TakesAnyKeyword,
        NoDefaults,
        UsesGlobalGenerators,
        IgnoresItsSeed,
    ],
)
def test_instances_and_runs_get_different_seeds_and_a_seed_repeats(env):
    def first_observations(seed):
        pool = open_pool(env, 4)
        pool.reset(seed)
        return pool.slots.current.vector

    first = first_observations(0)
    assert len(np.unique(first)) == first.size
    assert np.array_equal(first, first_observations(0))
    assert not np.intersect1d(first[:, -1], first_observations(1)[:, -1]).size
