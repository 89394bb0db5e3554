"""The standard Atari preprocessing."""

import sys

import gymnasium
import numpy as np
import pytest

import outpace
from helpers import open_pool
from outpace.run.folder import RunFolder
from outpace_worker.envs import atari
from outpace_worker.envs.images import from_screen
from outpace_worker.envs.vector import VectorRunner

STANDARD = {"action_repeat": 4, "image_size": (84, 84), "frame_stack": 4}


def test_ales_vector_env_matches_the_single_env(monkeypatch):
    monkeypatch.setattr(atari, "_NO_OPS", 0)
    args = {"repeat_action_probability": 0.0}
    single, native = (open_pool("ALE/Pong-v5", 2, native=n, args=args, **STANDARD) for n in (0, 1))
    assert isinstance(native._envs, VectorRunner)
    ids, rng, points_lost = single.reset(0), np.random.default_rng(0), 0
    native.reset(0)
    for _ in range(150):
        actions = rng.integers(6, size=(2, 1)).astype(float)
        for pool in (single, native):
            pool.send(ids, actions)
            pool.recv(np.inf)
        single_obs, native_obs = (
            pool.slots.current.images[0].astype(int) for pool in (single, native)
        )
        assert np.abs(single_obs - native_obs).max() <= 1
        assert single.slots.reward.tolist() == native.slots.reward.tolist()
        points_lost -= single.slots.reward.sum()
    assert points_lost > 0


def test_a_raw_screen_becomes_the_frame_that_training_saw():
    pool = open_pool("ALE/Breakout-v5", **STANDARD)
    pool.reset(0)
    screen = pool.call("ale")[0].getScreenRGB()
    difference = from_screen(screen, pool.spec.images[0]) - pool.slots.current.images[0][
        0, ..., 0
    ].astype(int)
    assert np.abs(difference).max() <= 1


def test_an_atari_id_trains_with_standard_preprocessing_and_its_policy_takes_raw_screens(train):
    run = train("ale_py:ALE/Pong-v5", steps=64, envs=2, epochs=1)
    expected = STANDARD | {"reward_clip": 1}
    assert {key: RunFolder(run).settings()[key] for key in expected} == expected
    env = gymnasium.make("ALE/Pong-v5")
    assert env.action_space.contains(outpace.load(run).act(env.reset(seed=0)[0]))
    assert outpace.evaluate(run, episodes=1, max_steps=20).rows[0]["length"] == 20


def test_a_missing_extra_is_named_with_its_install_command(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    for name in ("ALE/Nothing-v5", "ale_py:ALE/Pong-v5"):
        with pytest.raises(outpace.UsageError, match='pip install "ale-py"'):
            train(name)
