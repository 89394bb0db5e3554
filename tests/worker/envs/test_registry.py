"""An id is made as its own registry would make it."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Discrete

import outpace
from envs import ScriptedEnv
from helpers import collector_for, open_pool
from outpace import UsageError
from outpace_worker.envs.resolve import EnvSource

needs_the_registry = pytest.mark.skipif(
    not hasattr(pettingzoo, "parallel_registry"), reason="This PettingZoo has no registry"
)


class Levels(gymnasium.Env):
    """Modifies the list that it is given, and refuses a render mode that it lacks."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, levels, render_mode=None):
        assert render_mode in (None, "rgb_array")
        self.level, self.render_mode = levels.pop(), render_mode

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.level, True, False, {}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


@pytest.fixture
def levels(monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Levels-v0", Levels, kwargs={"levels": [1, 2]})
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    return entry.id


def test_each_instance_gets_its_own_registered_kwargs(levels, train):
    assert train(levels, envs=4, steps=16).mean_return == 2
    assert gymnasium.spec(levels).kwargs == {"levels": [1, 2]}


def test_the_arguments_of_make_itself_do_not_reach_the_env(levels):
    args = {"disable_env_checker": True, "render_mode": "rgb_array_list"}
    env = EnvSource(levels, args).make(0, 1, None)
    env.reset()
    env.step(0)
    assert np.shape(env.render()) == (2, 4, 4, 3)


@needs_the_registry
@pytest.mark.parametrize("name", ["classic/rps_v2", "classic/rps-v2", "pettingzoo:classic/rps"])
def test_pettingzoos_ids_train(name, train):
    run = train(name, env_arg={"max_cycles": 3}, envs=1, steps=24)
    assert run.episodes == 8


@needs_the_registry
def test_pettingzoos_time_limit_is_read_as_its_make_reads_it(monkeypatch):
    entry = pettingzoo.EnvSpec("Short-v0", "pettingzoo.classic.rps.rps:parallel_env", max_cycles=4)
    monkeypatch.setitem(pettingzoo.parallel_registry, entry.id, entry)
    for args in ({}, {"max_cycles": 9}, {"max_cycles": -1}):
        env = EnvSource("Short_v0", args).make(0, 1, None)
        reference = pettingzoo.make("parallel", "Short_v0", **args)
        assert env.unwrapped.max_cycles == reference.unwrapped.max_cycles


@needs_the_registry
def test_a_misspelt_pettingzoo_id_gets_a_suggestion(train):
    with pytest.raises(outpace.UsageError, match="Did you mean 'sisl/pursuit-v6'"):
        train("sisl/persuit_v6")


@pytest.mark.parametrize(("limit", "lengths"), [(-1, set()), (None, {5}), (7, {7})])
def test_max_episode_steps_means_what_it_does_to_gymnasium(monkeypatch, limit, lengths):
    endless = partial(ScriptedEnv, Discrete(2), lambda _: 0)
    spec = gymnasium.envs.registration.EnvSpec("Limited-v0", endless, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, "Limited-v0", spec)
    collector = collector_for(open_pool("Limited-v0", args={"max_episode_steps": limit}))
    collector.collect(30)
    assert {episode.length for episode in collector.take_episodes()} == lengths
    for wrong in (0, -2, 2.5, "many"):
        with pytest.raises(UsageError, match="-1 for no limit"):
            open_pool("Limited-v0", args={"max_episode_steps": wrong})
