"""Whole runs on tasks with known answers."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import outpace
from envs import Anything, Endless, Quiz, bit_quiz, picture, picture_quiz
from helpers import latest, metrics, same_arrays
from outpace_worker.envs.spaces import read_spec


def limited_vector(mode):
    makers = [lambda: gymnasium.wrappers.TimeLimit(Endless(), 5)] * 4
    return VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))


LIMITED = {"max_episode_steps": 5}
TIME_LIMITS = {
    "max_episode_steps": (Endless, LIMITED),
    "torch": (Endless, LIMITED | {"backend": "torch", "minibatch": 256}),
    "not-normalised": (Endless, LIMITED | {"normalize": False, "learning_rate": 0.01}),
    **{mode.name: (partial(limited_vector, mode), {}) for mode in AutoresetMode},
}


@pytest.mark.parametrize(("env", "settings"), TIME_LIMITS.values(), ids=TIME_LIMITS)
def test_an_endless_task_under_a_time_limit_is_worth_one_over_one_minus_gamma(train, env, settings):
    run = train(env, steps=30_000, gamma=0.9, **settings)
    assert outpace.load(run).value(np.zeros(2)) == pytest.approx(10, rel=0.02)
    assert run.mean_return == 5


def test_values_are_in_the_envs_own_units_and_clipped_rewards_are_reported_unclipped(train):
    env = partial(Endless, reward=-500.0)
    run = train(env, steps=20_000, gamma=0.8, **LIMITED)
    assert outpace.load(run).value(np.zeros(2)) == pytest.approx(-2500, rel=0.02)
    run = train(env, steps=20_000, gamma=0.8, reward_clip=1, **LIMITED)
    assert outpace.load(run).value(np.zeros(2)) == pytest.approx(-5, rel=0.02)
    assert run.mean_return == -2500


OBSERVATIONS = {
    "near-1000": (Box(990, 1010, (1,)), lambda bit: np.float32([1000 + 0.1 * bit])),
    "beyond-float32": (Box(0, 2e9, (1,), np.float64), lambda bit: np.array([1e9 + 0.5 * bit])),
    "tiny": (Box(0, 1, (1,)), lambda bit: np.float32([1e-6 * bit])),
    "float64-in-float32": (Box(0, 0.1, (2,)), lambda bit: np.array([0.1 * bit, 0.1])),
    "int64": (Box(0, 10**6, (2, 2), np.int64), lambda bit: np.full((2, 2), 5000 + bit)),
    "bool": (Box(0, 1, (1,), bool), lambda bit: [bool(bit)]),
    "scalar": (Box(0, 1, ()), float),
    "discrete": (Discrete(5, start=-1), lambda bit: 4 * bit - 1),
    "multi-discrete": (MultiDiscrete([3, 4], start=[2, -2]), lambda bit: np.array([2, bit - 2])),
    "multi-binary": (MultiBinary([2, 2]), lambda bit: np.int8([[1, 0], [0, bit]])),
    "nested": (
        Dict(a=Box(0, 1, (2,)), b=Tuple((Discrete(2), Dict(c=Discrete(2))))),
        lambda bit: {"b": (1, {"c": bit}), "a": np.zeros(2)},
    ),
    "channels-last": (Box(0, 255, (20, 24, 3), np.uint8), picture),
    "channels-first": (Box(0, 255, (3, 20, 24), np.uint8), lambda b: picture(b).transpose(2, 0, 1)),
    "grey": (Box(0, 255, (40, 40), np.uint8), partial(picture, shape=(40, 40))),
    "float-image": (Box(0, 1, (20, 24, 3)), partial(picture, bright=1, dtype=np.float64)),
    "shallow-depth": (
        Dict(depth=Box(0, np.inf, (20, 24, 1)), speed=Box(0, 1, (1,))),
        lambda bit: {"depth": 100 + picture(bit, (20, 24, 1), 0.01, np.float32), "speed": [0.5]},
    ),
}


@pytest.mark.parametrize(("space", "show"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_a_reloaded_policy_reads_each_kind_of_observation(train, capsys, space, show):
    # A CNN's gradient steps are slow, and it needs fewer of them.
    is_image = bool(read_spec(space, Discrete(2)).images)
    steps, epochs = (1800, 2) if is_image else (2500, 4)
    run = train(lambda: Quiz(space, show), steps=steps, rollout_steps=64, epochs=epochs)
    policy = outpace.load(run)
    assert run.mean_return > 0.85
    assert [policy.act(show(bit)) for bit in (0, 1)] == [0, 1]
    assert policy.value(show(0)) == pytest.approx(run.mean_return, abs=0.2)
    assert "Warning" not in capsys.readouterr().err


def test_each_part_of_a_hybrid_action_is_learnt_in_the_envs_own_units(train):
    space = Dict(
        gear=Discrete(3, start=-1),
        pedals=Box(np.float32([1, -50]), np.float32([3, 10])),
        rest=Tuple((MultiBinary(2), MultiDiscrete([2, 3], start=[5, 0]), Box(0, 4, (1,), int))),
    )

    def errors(bit, action):
        flags, dice, count = action["rest"]
        return [
            action["gear"] != 2 * bit - 1,
            *abs(action["pedals"] - [(1.5, -40), (2.5, 0)][bit]) / [1, 30],
            *(flags != [bit, 1 - bit]),
            *(dice != [5 + bit, 2 * bit]),
            abs(count[0] - 1 - 3 * bit) / 2,
        ]

    quiz = partial(Quiz, Discrete(2), int, space, lambda *pair: -np.sum(errors(*pair)))
    policy = outpace.load(train(quiz, steps=40_000))
    for bit in (0, 1):
        assert space.contains(policy.act(bit))
        assert max(errors(bit, policy.act(bit))) < 0.15


@pytest.mark.parametrize(
    ("low", "high", "best"), [(-np.inf, np.inf, 2), (5, np.inf, 7), (-np.inf, -3, -5), (4, 4, 4)]
)
def test_actions_with_open_or_equal_bounds_are_learnt(train, low, high, best):
    quiz = partial(Quiz, Discrete(2), int, Box(low, high, (1,)), lambda _, a: -abs(a[0] - best))
    assert outpace.load(train(quiz, steps=8000)).act(0) == pytest.approx([best], abs=0.2)


class Recall(gymnasium.Env):
    """Shows a bit, then two blanks, and then asks for the bit."""

    action_space = Discrete(2)

    def __init__(self, space, show):
        self.observation_space, self.show = space, show

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.steps = int(self.np_random.integers(2)), 0
        return self.show(self.bit), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == 3
        return self.show(0) * 0, float(over and action == self.bit), over, False, {}


@pytest.mark.parametrize(
    "kind", ["tiny", pytest.param("channels-last", marks=pytest.mark.integration)]
)
def test_stacked_frames_give_a_memory_of_just_that_length(train, kind):
    space, show = OBSERVATIONS[kind]
    env = partial(Recall, space, show)
    assert train(env, steps=6000, rollout_steps=256, frame_stack=2).mean_return < 0.7
    run = train(env, steps=6000, rollout_steps=256, frame_stack=3)
    policy = outpace.load(run)
    assert outpace.evaluate(policy, env, episodes=20).mean_return == 1
    for bit in (0, 1, 1, 0):
        policy.reset()
        policy.act(show(bit))
        before = policy.value(show(0) * 0)
        policy.act(show(0) * 0)
        assert policy.act(show(0) * 0) == bit
        assert before > 0.7


@pytest.mark.parametrize(
    "native_vector", [True, pytest.param(False, marks=pytest.mark.integration)]
)
def test_the_defaults_solve_cartpole(train, native_vector):
    run = train("CartPole-v1", steps=300_000, until_return=475, native_vector=native_vector)
    assert (run.stopped_by, run.mean_return >= 475) == ("return", True)
    assert outpace.evaluate(run, episodes=5).mean_return >= 475


@pytest.mark.parametrize("env", [Anything, picture_quiz, "CartPole-v1"])
def test_a_seed_gives_identical_weights_and_another_seed_does_not(train, env):
    settings = {"deterministic": True, "rollout_steps": 128, "epochs": 2}
    runs = (train(env, steps=384, seed=seed, **settings) for seed in (3, 3, 4))
    first, again, other = (latest(run).snapshot.weights for run in runs)
    assert same_arrays(first, again)
    assert not same_arrays(first, other)


@pytest.mark.parametrize("env", [bit_quiz, Anything, picture_quiz])
def test_updating_the_normalizer_does_not_change_ppos_ratio(train, env):
    run = train(env, steps=256, rollout_steps=64, minibatch=64, epochs=1, clip=1e-4)
    assert [row["clip_fraction"] for row in metrics(run)] == ["0"] * 4


@pytest.mark.parametrize(("target_kl", "change"), [(1e-12, 1 / 1.5), (100.0, 1.0)])
def test_target_kl_only_lowers_the_actors_rate_and_a_resumed_run_keeps_it(train, target_kl, change):
    run = train(bit_quiz, steps=192, rollout_steps=64, target_kl=target_kl)
    rows = metrics(outpace.resume(run, env=bit_quiz, steps=384, quiet=True))
    shares = [float(row["actor_learning_rate"]) / float(row["learning_rate"]) for row in rows]
    assert shares == pytest.approx([change**update for update in range(6)], rel=1e-3)


def test_learning_that_diverges_stops_with_the_last_finite_weights_saved(train, tmp_path):
    with pytest.raises(outpace.OutpaceError, match=r"diverged.*learning_rate"):
        train(Anything, steps=5000, learning_rate=1e30, out="run")
    assert all(np.isfinite(weight).all() for weight in latest("run").snapshot.weights.values())
