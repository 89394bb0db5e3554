"""Which Habitat envs count as open, with a stand-in for `habitat.RLEnv` that needs no client."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from gymnasium.spaces import Discrete

from outpace import UsageError
from outpace_worker.ipc.serve import EnvConfig


class RLEnv:
    __module__ = "habitat.core.env"
    observation_space = action_space = Discrete(2)
    habitat_env = SimpleNamespace(episodes=[], _config={}, action_space=None)
    step = reset = None

    def __init__(self):
        self.unwrapped, self.is_closed = self, False

    def close(self):
        self.is_closed = True


def launched(env):
    return closing(EnvConfig(env, {}, {}, seed=0).launch())


def test_the_users_own_env_object_stays_open_and_can_be_used_again():
    env = RLEnv()
    for _ in range(2):
        with launched(env) as env_factory:
            assert env_factory.adapter.env is env
    assert not env.is_closed


def test_outpace_keeps_only_one_env_of_its_own_open():
    with launched(RLEnv) as env_factory, pytest.raises(UsageError, match="only one Habitat"):
        env_factory.grow(2)
    assert env_factory.adapter.env.is_closed
