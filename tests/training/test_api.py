"""Callbacks, transfer, encoders, loaded policies and evaluation."""

import gc
import shutil
import signal
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium
import gymnasium.utils.env_checker
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import outpace
from envs import Anything, Counter, Endless, Quiz, bit_quiz, picture, picture_quiz
from helpers import latest, metrics, same_arrays
from outpace import OutpaceError, UsageError


def wrapped():
    return gymnasium.wrappers.TimeLimit(Endless(), 2)


@pytest.mark.parametrize("env", [wrapped, lambda: VectorWrapper(SyncVectorEnv([wrapped] * 4))])
def test_a_callback_sees_metrics_reaches_every_instance_and_stops_the_run(train, env):
    returns = []

    def curriculum(update):
        returns.append(update.metrics["mean_return"])
        assert update.call("set_reward", reward=10.0) == [10.0] * 4
        if len(returns) == 2:
            update.stop()

    run = train(env, envs=4, rollout_steps=400, callback=curriculum)
    assert (returns, run.stopped_by, latest(run).steps) == ([2, 20], "callback", 800)


def test_a_callback_reaches_the_instances_of_an_id_that_has_a_native_vector_env(train):
    seen = []
    train("CartPole-v1", steps=100, envs=2, callback=lambda update: seen.extend(update.call("tau")))
    assert seen == [0.02, 0.02]


def test_a_failing_callback_loses_no_training(train):
    with pytest.raises(OutpaceError, match="callback raised ZeroDivisionError"):
        train(Endless, rollout_steps=64, callback=lambda update: 1 / 0, out="run")
    assert latest("run").steps == 64
    with pytest.raises(UsageError, match="Did you mean 'set_reward'"):
        train(wrapped, callback=lambda update: update.call("set_rewards", 1))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_saves_the_run_raises_and_restores_the_handler(train, name):
    number = getattr(signal, name, None) or pytest.skip(f"this system has no {name}")
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(Endless, out="run", callback=lambda update: signal.raise_signal(number))
    assert latest("run").progress.stopped_by == "signal"
    assert signal.getsignal(number) == before


def test_init_from_carries_weights_normalisers_and_shape_but_not_counters(train):
    far = partial(Quiz, Box(0, 2000, (1,)), lambda bit: np.float32([1000 + bit]))
    parent = train(far, steps=12_000, hidden=[16], frame_stack=2)
    child = train(far, steps=256, init_from=parent, learning_rate=0, seed=1)
    assert child.mean_return > 0.9 > train(far, steps=256).mean_return
    assert same_arrays(latest(child).snapshot.weights, latest(parent).snapshot.weights)
    assert (child.steps, metrics(child)[0]["updates"]) == (256, "1")
    with pytest.raises(UsageError, match=r"hidden=\[16\]"):
        train(far, init_from=parent, hidden=[8])
    with pytest.raises(UsageError, match=r"as Box\(.*\(1,\).*but the env has .* Box\(.*\(3,\)"):
        train(bit_quiz, init_from=parent)


def test_info_numbers_are_logged_as_they_appear_and_their_names_stay_text(train):
    class LateInfo(Counter):
        def step(self, action):
            *result, info = super().step(action)
            late = {'=A1,"x"\ny': {"depth": np.array([2])}} if self.now[1] > 30 else {}
            return *result, info | late

    run = train(LateInfo, envs=1, steps=600, rollout_steps=60)
    first, *_, last = metrics(run)
    means = {"midway.episode_mean": 1, '=A1,"x"\ny.depth.episode_mean': 2}
    assert run.info == {"success": 0.5, '=A1,"x"\ny.depth': 2} | means
    assert (first['info/=A1,"x"\ny.depth'], last['info/=A1,"x"\ny.depth']) == ("", "2")
    assert last["info/success"] == "0.5"
    assert '"x"\\ny' in str(run)


class RowMeans(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        channels, height, _ = space.shape
        self.layers = torch.nn.Sequential(torch.nn.Linear(channels * height, 8), torch.nn.Dropout())

    def forward(self, images):
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert 0 <= images.min() <= images.max() <= 1
        return self.layers(images.mean(3).flatten(1))


def test_an_encoder_class_is_trained_saved_and_found_again(train):
    run = train(picture_quiz, encoder=RowMeans, steps=4000, rollout_steps=256, learning_rate=3e-3)
    assert [outpace.load(run).act(picture(bit)) for bit in (0, 1)] == [0, 1]
    assert np.abs(latest(run).optimizer["mean.encoder.module.layers.0.weight"]).max() > 0
    assert outpace.evaluate(run).mean_return == 1


def test_an_encoder_instance_gets_a_dict_is_left_unchanged_and_keeps_frozen_weights(train):
    class Joined(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.free = (
                torch.nn.Linear(3, 4).requires_grad_(False),
                torch.nn.LazyLinear(4),
            )

        def forward(self, parts):
            return self.frozen(parts["a.bit"]) + self.free(parts["grid"].flatten(1))

    space = Dict(a=Dict(bit=Discrete(3)), grid=Box(0, 1, (2, 2)))
    env, encoder = (
        partial(Quiz, space, lambda b: {"a": {"bit": b}, "grid": np.eye(2)}),
        Joined(),
    )
    run = train(env, encoder=encoder, steps=4000)
    assert np.array_equal(
        latest(run).snapshot.weights["encoder.module.frozen.bias"], encoder.frozen.bias
    )
    assert encoder.free.has_uninitialized_params()
    with pytest.raises(UsageError, match="encoder="):
        outpace.load(run)
    with pytest.raises(OutpaceError, match=r"encoder raised.*\n.*'grid': \(2, 2, 2\)"):
        outpace.load(run, encoder=torch.nn.Linear(9, 9))
    assert outpace.evaluate(outpace.load(run, encoder=Joined), env).mean_return == 1


@pytest.mark.parametrize("channels", [1, 3])
def test_an_encoder_may_flatten_with_view(train, channels):
    class Classic(torch.nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    shape = (20, 24, channels)
    env = partial(Quiz, Box(0, 255, shape, np.uint8), partial(picture, shape=shape))
    run = train(env, encoder=Classic(channels, 2, 8, 4), steps=1500)
    assert (
        outpace.evaluate(outpace.load(run, encoder=Classic(channels, 2, 8, 4)), env).mean_return
        == 1
    )


def test_a_value_that_never_varied_in_training_does_not_affect_the_policy(train):
    env = partial(Quiz, Box(-20, 20, (3,)), lambda bit: np.float32([bit, 9.81, 0]))
    policy = outpace.load(train(env, steps=1000))
    assert policy.value([1, 9.81, 1e-6]) == policy.value(np.float32([1, 9.81, 0]))


def test_loading_runs_no_code_from_the_folder(train, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    run = train(picture_quiz, encoder=RowMeans, steps=16)
    (run.path / "trap.py").write_text("open('executed', 'w')")
    config, names = (run.path / "config.yaml").read_text(), f"{run.path.name}/trap.py:A"
    for name in (names, f"{run.path.name}.trap:A", "os:abort"):
        (run.path / "config.yaml").write_text(f"env: {names}\ncallback: {names}\nencoder: {name}")
        with pytest.raises(UsageError, match="If you trust it"):
            outpace.load(run)
    assert outpace.load(run, encoder=RowMeans).act(picture(0)) in (0, 1)
    assert not Path("executed").exists()
    assert "test_api.py:RowMeans" in config


def test_a_policy_works_after_its_folder_has_moved_and_checks_what_it_is_given(train):
    shutil.move(train(bit_quiz, steps=3000), "moved")
    policy, zero = outpace.load("moved"), np.float32([0, 1, 1])
    assert (policy.act(zero), policy.act(zero, mask=[False, True]), policy.act(zero)) == (0, 1, 0)
    for observation, mask, message in (
        (np.zeros((5, 3)), None, r"shape \(5, 3\)"),
        ([0, np.nan, 0], None, r"observation\[1\] is nan"),
        (zero, [True], "needs 2 values"),
        (zero, [0, 0], "forbids every choice"),
    ):
        with pytest.raises(UsageError, match=message):
            policy.act(observation, mask=mask)


def test_evaluation_takes_other_arguments_and_other_envs_and_reports_each_episode(train):
    run = train(Counter, env_arg={"length": 2}, steps=100)
    result = outpace.evaluate(run, episodes=2, env_arg={"length": 4})
    assert len({row.pop("seed") for row in result.rows}) == 2
    infos = ({"success": success, "midway.episode_mean": 1} for success in (1, 0))
    assert result.rows == [{"return": 10, "length": 4, "capped": False, "info": i} for i in infos]
    assert outpace.evaluate(run).mean_return == 3
    uneven = SyncVectorEnv([partial(Counter, length=1), partial(Counter, length=9)])
    result = outpace.evaluate(run, VectorWrapper(uneven), episodes=6)
    assert (result.episodes, result.mean_return, result.std_return) == (6, 23, 22)
    with pytest.raises(UsageError, match="does not fit this env"):
        outpace.evaluate(run, Anything)


def test_evaluation_repeats_with_its_seed_and_agrees_with_acting_by_hand(train):
    policy, seen = outpace.load(train(Anything, steps=1000, frame_stack=3)), []

    class Spy(gymnasium.Wrapper):
        def reset(self, **options):
            policy.reset()
            self.observation, info = self.env.reset(**options)
            return self.observation, info

        def step(self, action):
            seen.append(
                gymnasium.utils.env_checker.data_equivalence(action, policy.act(self.observation))
            )
            self.observation, *rest = self.env.step(action)
            return self.observation, *rest

    first, again, other = (outpace.evaluate(policy, Spy(Anything()), seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert len(seen) > 50
    assert all(seen)


def test_evaluation_of_an_endless_env_is_capped_and_says_so(train, capsys):
    result = outpace.evaluate(train(Endless, steps=10), episodes=3, max_steps=50)
    assert [(row["return"], row["capped"]) for row in result.rows] == [(50, True)] * 3
    assert "3 of the episodes were cut at 50 steps" in capsys.readouterr().err


def test_memory_is_flat_over_a_long_run(train, monkeypatch):
    # The first checkpoint loads TensorBoard, so it must come before the first measurement.
    monkeypatch.setattr("outpace.training.run_writer._FIRST_CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr("outpace.training.run_writer._CHECKPOINT_SECONDS", float("inf"))
    # How many rows wait to be written would otherwise depend on the machine's speed.
    monkeypatch.setattr("outpace.training.run_writer._METRICS_SECONDS", -1.0)
    monkeypatch.setattr("outpace.run.events._SECONDS_BETWEEN_ROWS", float("inf"))
    monkeypatch.setattr("outpace.stalls.recent_steps._KEPT", 1000)  # So that it is full by then.
    held = {}

    def measure(update):
        if update.metrics["updates"] in (100, 300):
            gc.collect()
            sys._clear_type_cache()  # It holds a few thousand names from Numba's calls.
            snapshot = tracemalloc.take_snapshot()
            outpace_only = snapshot.filter_traces([tracemalloc.Filter(True, "*/outpace*/*")])
            held[update.metrics["updates"]] = sum(trace.size for trace in outpace_only.traces)

    tracemalloc.start()
    try:
        train(bit_quiz, envs=4, rollout_steps=32, steps=32 * 300, callback=measure)
    finally:
        tracemalloc.stop()
    assert held[300] - held[100] < 24_000  # One float kept for each step would be 160,000.
