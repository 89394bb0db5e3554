"""Making, finding and closing env instances."""

import enum
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import outpace
from envs import Anything, Counter, Endless
from helpers import ENVS, collector_for, open_pool
from outpace import UsageError
from outpace_worker import names


def test_training_does_not_change_the_callers_random_numbers(train):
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
def test_a_simulator_forked_during_a_run_can_be_terminated(train):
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

    class KeepsActions(Anything):
        def step(self, action):
            kept.append((action, action.copy()))
            result = super().step(action)
            action += 100
            return result

    env = partial(KeepsActions, Discrete(2), Box(-1, 1, (2,)))
    rollout = collector_for(open_pool(env, 2, action_repeat=2)).collect(20)
    assert np.abs(rollout.actions).max() < 50
    assert all(np.array_equal(action, first + 100) for action, first in kept)


@pytest.mark.parametrize("parameter", ["index", "rank"])
def test_a_factory_receives_the_index_of_its_instance(parameter):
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


def test_a_factory_that_returns_the_same_env_twice_is_refused(train):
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
