"""Vector envs in each autoreset mode, and the choice of an id's native vector env."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from envs import Counter
from helpers import collector_for, open_pool
from outpace_worker.envs.vector import VectorRunner


@pytest.mark.parametrize(
    ("changes", "is_native"),
    [
        ({}, True),
        ({"max_episode_steps": 7}, True),
        ({"gravity": 1.0}, False),
        ({"force_mag": 9}, False),
    ],
)
def test_a_native_vector_env_is_used_only_if_it_matches_the_single_env(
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


class Undeclared(VectorWrapper):
    """Declares no autoreset mode, and has its own name for the final observation."""

    def __init__(self, mode, key):
        def make():
            return gymnasium.wrappers.TransformObservation(Counter(), np.copy, None)

        super().__init__(SyncVectorEnv([make] * 2, autoreset_mode=mode))
        self.metadata, self.key = {}, key

    @property
    def unwrapped(self):
        return self

    def step(self, actions):
        *parts, info = super().step(actions)
        return *parts, {key.replace("final_obs", self.key): each for key, each in info.items()}


@pytest.mark.parametrize(
    ("mode", "key"),
    [("SameStep", "final_observation"), ("SameStep", "final_obs"), ("NextStep", "")],
)
def test_an_undeclared_autoreset_mode_is_read_from_the_first_ending(mode, key):
    collector = collector_for(open_pool(Undeclared(mode, key)))
    rollout = collector.collect(40)
    episodes = collector.take_episodes()
    assert {(episode.reward, episode.length) for episode in episodes} == {(6, 3)}
    assert {episode.info["success"] for episode in episodes} == {0, 1}
    finals = rollout["successor"][rollout["terminated"] | rollout["truncated"]]
    assert set(rollout.observations.vector[finals, 2]) == {3}


def test_an_overwritten_final_observation_is_never_the_next_episodes_first():
    env = VectorWrapper(SyncVectorEnv([Counter] * 2, autoreset_mode="SameStep"))
    rollout = collector_for(open_pool(env)).collect(40)
    truncated, vectors = np.flatnonzero(rollout["truncated"]), rollout.observations.vector
    assert len(truncated)
    assert np.array_equal(vectors[rollout["successor"][truncated]], vectors[truncated])
