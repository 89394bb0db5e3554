"""Envs as people really write and name them."""

import enum
import multiprocessing
import os
import random
import signal
import sys
import time
from dataclasses import InitVar, dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import outpace
from envs import Anything, Counter, Endless, Quiz, picture
from helpers import ENVS, collector_for, open_pool
from outpace import UsageError
from outpace_worker import names
from outpace_worker.envs.vector import VectorRunner


class Legacy(gym.Env):
    """Endless under a time limit of its own, in the manner of 2018."""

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


class TakesAnything(Legacy):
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
def test_old_style_envs_train_and_their_time_limits_are_not_terminations(train, env):
    run = train(env, steps=20_000, gamma=0.8)
    assert outpace.load(run).value([0.5, 0.5]) == pytest.approx(5, rel=0.02)
    assert (run.mean_return, run.info) == (5, {})
    assert open_pool(env).call("render", mode="rgb_array") == ["rgb_array"]


@dataclass
class EntryOfGym23:
    id_requested: InitVar[str]
    entry_point: type
    max_episode_steps: int
    kwargs: dict


class Paid(Legacy):
    def __init__(self, pay, tax=0):
        super().__init__()
        self.net = pay - tax


@pytest.mark.parametrize(
    "entry",
    [
        SimpleNamespace(entry_point=Paid, max_episode_steps=2, _kwargs={"pay": 5}),  # Gym 0.21.
        EntryOfGym23("Paid-v0", Paid, 2, {"pay": 5}),
    ],
)
def test_the_ids_of_gym_before_0_24_are_made_with_their_arguments(entry, monkeypatch):
    registry = SimpleNamespace(env_specs={"Paid-v0": entry})
    monkeypatch.setattr(gym.envs.registration, "registry", registry)
    pool = open_pool("Paid-v0", args={"tax": 1})
    assert pool.call("net") == [4]
    assert pool.call("spec")[0].kwargs == {"pay": 5, "tax": 1}


def test_done_without_the_mark_of_a_time_limit_is_a_termination():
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


class Superstitious(Endless):
    """Ignores its seed, and draws from the global generators when it is built and reset."""

    def __init__(self):
        super().__init__()
        self.observation_space, self.layout = Box(0, 1, (3,)), np.random.rand()

    def reset(self, seed=None, options=None):
        return np.array([self.layout, np.random.rand(), random.random()]), {}


class Forgetful(Endless):
    def reset(self, seed=None, options=None):
        return np.array([self.np_random.random(), self.observation_space.sample()[0]]), {}


@pytest.mark.parametrize(
    "env",
    [Endless, Legacy, HalfPorted, OldWrapper, TakesAnything, NoDefaults, Superstitious, Forgetful],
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


def test_the_callers_own_random_numbers_go_on_undisturbed(train):
    def draws(between):
        np.random.seed(1), random.seed(1)
        between()
        return np.random.rand(), random.random()

    assert draws(lambda: outpace.evaluate(train(Counter, steps=10))) == draws(lambda: None)


def test_dict_keys_need_only_equal_strings_or_integers(train):
    class Key(str, enum.Enum):
        SPEED = "speed"

    space = Dict({Key.SPEED: Discrete(2), np.str_("a"): Dict({np.int64(3): Discrete(2)})})
    env = partial(Anything, space, space)
    assert outpace.resume(train(env, steps=8), env=env, steps=16, quiet=True).steps == 16
    with pytest.raises(UsageError, match="strings or integers"):
        train(Anything(Dict({(1, 2): Discrete(2)})))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_simulator_forked_in_mid_run_can_be_terminated(train):
    def restart_simulator(update):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(30)), daemon=True)
        child.start()
        started.wait(30)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    assert train(Endless, steps=8, callback=restart_simulator).stopped_by == "steps"


def test_an_env_may_keep_and_change_the_actions_that_it_is_given():
    kept = []

    class Hoarder(Anything):
        def step(self, action):
            kept.append((action, action.copy()))
            result = super().step(action)
            action += 100
            return result

    env = partial(Hoarder, Discrete(2), Box(-1, 1, (2,)))
    rollout = collector_for(open_pool(env, 2, action_repeat=2)).collect(20)
    assert np.abs(rollout.actions).max() < 50
    assert all(np.array_equal(action, first + 100) for action, first in kept)


@pytest.mark.parametrize(("bright", "warnings"), [(0.8, 1), (203.9, 0)])
def test_floats_in_a_byte_image_keep_their_brightness(caplog, bright, warnings):
    show = partial(picture, bright=bright, dtype=np.float32)
    pool = open_pool(lambda: Quiz(Box(0, 255, (20, 24, 3), np.uint8), show), 2)
    pool.reset(0)
    assert pool.slots.current.images[0].max() == 204
    assert len(caplog.records) == warnings


@pytest.mark.parametrize("parameter", ["index", "rank"])
def test_a_factory_is_told_its_copys_number(parameter):
    factory = {"index": lambda index: Counter(index), "rank": lambda rank=0: Counter(rank)}
    assert open_pool(factory[parameter], 3).call("length") == [3, 4, 5]


def test_envs_that_outpace_made_are_closed_and_the_users_own_is_not(train):
    made, closed = [], []

    class Closing(Endless):
        def __init__(self):
            super().__init__()
            made.append(self)

        def close(self):
            closed.append(self)
            raise RuntimeError("already closed")

    assert train(Closing(), steps=10).plan["envs"] == 1
    assert not closed
    train(Closing, steps=10, envs=3)
    assert closed
    assert sorted(map(id, closed)) == sorted(map(id, made[1:]))


def test_a_factory_that_returns_one_env_again_and_again_is_refused(train):
    env = Endless()
    with pytest.raises(UsageError, match=r"same env twice.*--envs 1"):
        train(lambda: env, steps=10)


def test_every_way_of_naming_an_env_finds_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my sims/kit").mkdir(parents=True)
    Path("my sims/neighbour_of_json.py").write_text("from envs import Counter")
    Path("my sims/json.py").write_text("from neighbour_of_json import Counter")
    Path("my sims/kit/__init__.py").write_text("from envs import Counter")
    Path("my sims/kit/world.py").write_text("from . import Counter")
    Path("registers.py").write_text("import gymnasium; gymnasium.register('Up-v3', 'envs:Counter')")
    for name in (
        *(f"{ENVS}:Counter", "envs:Counter", "my sims/json.py:Counter"),
        *("my sims/kit/world.py:Counter", "registers:Up-v3", "registers.py:Up-v3", "Up"),
    ):
        assert open_pool(name, args={"length": 7}).call("length") == [7]


def test_a_windows_drive_is_part_of_the_path():
    assert names.split(r"C:\sims\env.py:Maze") == (r"C:\sims\env.py", "Maze")
    assert names.split(r"C:\sims\env.py") == ("", r"C:\sims\env.py")


@pytest.mark.parametrize(
    ("changes", "is_native"),
    [
        ({}, True),
        ({"max_episode_steps": 7}, True),
        ({"gravity": 1.0}, False),
        ({"force_mag": 9}, False),
    ],
)
def test_a_native_vector_env_is_used_only_if_it_plays_the_same_game(
    monkeypatch, changes, is_native
):
    from gymnasium.envs.classic_control import CartPoleEnv

    limit = changes.get("max_episode_steps", 500)

    def variant():
        env = CartPoleEnv()
        vars(env).update(changes)
        return env

    stock = gymnasium.spec("CartPole-v1")
    spec = gymnasium.envs.registration.EnvSpec(
        "Variant-v0", variant, max_episode_steps=limit, vector_entry_point=stock.vector_entry_point
    )
    monkeypatch.setitem(gymnasium.registry, "Variant-v0", spec)
    pool = open_pool("Variant-v0", 4, native=True)
    assert isinstance(pool._envs, VectorRunner) == is_native
    collector = collector_for(pool)
    collector.collect(500)
    episodes = collector.take_episodes()
    assert all(episode.reward == episode.length <= limit for episode in episodes)
    assert len(episodes) > 4
