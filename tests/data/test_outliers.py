"""No single value can spoil a run's scales, and different inputs stay different."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import outpace
from helpers import latest


class Sign(gymnasium.Env):
    """Name the sign of the first number, 20 times. Each instance has one glitch, at step `at`."""

    def __init__(self, at=None, reading=None, reward=None, offset=0.0, continuous=False):
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.at, self.reading, self.reward, self.offset, self.steps = at, reading, reward, offset, 0

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.array([self.offset + self.sign, self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ends_at = self.steps + 20
        return self.observe(), {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (self.sign > 0))
        observation = self.observe()
        self.steps += 1
        if self.steps == self.at:
            observation[0] = observation[0] if self.reading is None else self.reading
            reward = self.reward or reward
        return observation, reward, False, self.steps == self.ends_at, {}


class Scripted(gymnasium.Env):
    """Its observation and reward are functions of the number of steps taken, and of a generator."""

    action_space = Discrete(2)

    def __init__(self, observe=lambda step, rng: 0.0, reward=lambda step: 1.0, shape=(1,)):
        self.observation_space = Box(-np.inf, np.inf, shape, np.float64)
        self.observe, self.reward, self.steps = observe, reward, 0

    def observation_now(self):
        return np.broadcast_to(
            self.observe(self.steps, self.np_random), self.observation_space.shape
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_now(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_now(), self.reward(self.steps), self.steps % 10 == 0, False, {}


class RareAlarm(Scripted):
    """An alarm of level 1 or 2, once in 300 steps, each with its own right action."""

    def __init__(self):
        super().__init__(self.level)

    def level(self, step, rng):
        self.alarm = rng.integers(1, 3) * (rng.random() < 1 / 300)
        return float(self.alarm)

    def step(self, action):
        reward = bool(self.alarm) * (1.0 if action == self.alarm - 1 else -1.0)
        self.steps += 1
        return self.observation_now(), reward, False, self.steps % 1000 == 0, {}


class FarGoal(gymnasium.Env):
    """Going left pays 1 at once. The goal, 8 steps to the right, pays 1,000."""

    observation_space, action_space = Box(0, 8, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.steps = max(0, self.place + 2 * action - 1), self.steps + 1
        arrived = self.place == 8
        reward = 1000.0 if arrived else float(action == 0)
        return np.array([self.place], np.float32), reward, arrived, self.steps == 40, {}


def inputs(run, *values):
    normalizer = latest(run).snapshot.normalizer
    return normalizer.stacked_inputs(np.array(values, np.float64).reshape(-1, 1, 1)).ravel()


def scripted(train, *args, steps=2000, settings=(), **more):
    return train(lambda: Scripted(*args, **more), steps=steps, **dict(settings))


@pytest.mark.parametrize(
    ("glitch", "message"),
    [
        ({"at": 305, "reading": 1e6}, "observation[0] was 1e+06"),
        ({"at": 1, "reading": -3e38}, "observation[0] was -3e+38"),
        ({"at": 41, "reading": 0.0, "offset": 2.0**40}, "observation[0] was 0"),
        ({"at": 50, "reward": -1e9}, "A reward was -1e+09"),
        ({"at": 1, "reward": 1e4}, "A reward was 10000"),
    ],
)
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_a_glitch_in_each_instance_is_reported_once_and_does_no_harm(
    train, capfd, algo, glitch, message
):
    assert train(Sign, env_arg=glitch, algo=algo, steps=12_000).mean_return > 19
    assert capfd.readouterr().err.count(message) == 1


@pytest.mark.integration
@pytest.mark.parametrize("glitch", [{"reading": 1e6}, {"reward": -1e4}])
@pytest.mark.parametrize("algo", ["sac", "rainbow"])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_glitch_does_not_harm_off_policy_learning(train, algo, glitch, seed):
    args = glitch | {"at": 3, "continuous": algo == "sac"}
    run = train(Sign, env_arg=args, algo=algo, steps=10_000, seed=seed, deterministic=True)
    assert outpace.evaluate(run, Sign(continuous=algo == "sac"), episodes=200).mean_return > 19


@pytest.mark.parametrize("algo", ["ppo", pytest.param("rainbow", marks=pytest.mark.integration)])
def test_a_rare_large_reward_that_is_real_is_learnt_at_its_true_value(train, algo):
    run = train(FarGoal, algo=algo, steps=20_000, deterministic=True)
    assert outpace.evaluate(run).mean_return >= 1000
    assert outpace.load(run).value(np.array([7], np.float32)) == pytest.approx(1000, rel=0.15)


@pytest.mark.parametrize("env", ["CartPole-v1", FarGoal])
def test_an_ordinary_env_is_not_reported(train, capfd, env):
    train(env, steps=5000)
    assert not capfd.readouterr().err


def test_one_envs_rewards_near_zero_do_not_make_its_usual_ones_outliers(train, capfd):
    env = Scripted(reward=lambda step: 1.0 if step % 10 else 4.0 ** -(step % 13))
    train(env, steps=512, quiet=False)
    assert "far beyond" not in capfd.readouterr().err


def test_rare_levels_are_told_apart(train):
    policy = outpace.load(train(RareAlarm, steps=100_000), sample=False)
    assert [policy.act([level]) for level in (1.0, 2.0)] == [0, 1]


@pytest.mark.parametrize("offset", [0, 2**40])
def test_neighbouring_integers_stay_apart(train, offset):
    run = scripted(train, lambda step, rng: float(offset + rng.integers(2)))
    assert inputs(run, offset, offset + 1) == pytest.approx([-1, 1], abs=0.1)


def test_inputs_far_beyond_the_statistics_stay_in_order_and_small(train):
    run = scripted(train, lambda step, rng: rng.normal())

    @given(st.floats(-1e30, 1e30), st.floats(0.01, 10))
    def check(value, gap):
        low, high = inputs(run, value, value + gap * (1 + abs(value)))
        assert -100 < low < high < 100

    check()


@pytest.mark.parametrize("share", [0.02, 0.7])
def test_a_sentinel_for_no_reading_does_not_set_the_scale_however_often_it_comes(train, share):
    run = scripted(train, lambda step, rng: 1e6 if rng.random() < share else rng.normal())
    low, high, sentinel = inputs(run, -1, 1, 1e6)
    assert 1.5 < high - low < 5
    assert sentinel > 10


def test_a_glitch_that_was_an_elements_first_change_is_forgotten(train):
    run = scripted(train, lambda step, rng: {5: 1e6}.get(step, rng.normal() * (step > 100)))
    assert inputs(run, -1, 1) == pytest.approx([-1, 1], abs=0.5)


def test_a_glitch_that_was_the_first_reward_is_forgotten(train):
    run = scripted(train, reward=lambda step: {5: -1e9}.get(step, float(step > 100)), steps=8000)
    assert latest(run).snapshot.normalizer.return_scale[1] < 10


def test_a_lasting_change_of_scale_is_followed(train):
    run = scripted(train, lambda step, rng: rng.normal() * (1e4 if step > 50 else 1))
    assert inputs(run, -1e4, 1e4) == pytest.approx([-1, 1], abs=0.3)


def test_what_was_common_in_the_past_stays_in_the_scale(train):
    """As when a policy has learnt to keep still. A new scale would change what its inputs mean."""
    run = scripted(
        train, lambda step, rng: rng.normal() * (1e-4 if step > 200 else 1), steps=30_000
    )
    assert inputs(run, 1) == pytest.approx((30_000 / 1600) ** 0.5, rel=0.7)


def test_the_outlier_counts_survive_a_resume(train):
    def make():
        return Scripted(lambda step, rng: rng.normal())

    def glitching():
        return Scripted(lambda step, rng: rng.uniform(1e6, 2e6) if step == 1 else 0.0, lambda _: 1)

    run = train(make, steps=4000)
    outpace.resume(run, env=glitching, steps=4100, quiet=True)
    assert inputs(run, -1, 1) == pytest.approx([-1, 1], abs=0.2)


def test_a_reward_that_was_usual_at_first_is_no_outlier_after_a_resume(train, capsys):
    def make():  # Most rewards are 1. The rest are tiny, but of more different sizes.
        return Scripted(reward=lambda step: 1.0 if step % 4 else 4.0 ** -(5 + step // 4 % 8))

    run = train(make, steps=512, envs=1)
    outpace.resume(run, steps=1024, env=make, quiet=True)
    assert "A reward was" not in capsys.readouterr().err


def test_an_extreme_frame_is_left_out_of_a_depth_images_statistics(train):
    def depth(step, rng):
        return 1e6 if step in (1, 2, 3, 4, 5) else rng.normal(size=(16, 16, 1))

    run = scripted(train, depth, shape=(16, 16, 1), steps=256, settings={"envs": 4, "epochs": 1})
    _, scale = latest(run).snapshot.normalizer.image_scale(0, by_pixel=True)
    assert scale == pytest.approx(1, abs=0.3)
