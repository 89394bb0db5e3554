"""The settings that `outpace tune` searches."""

import numpy as np
import pytest

import outpace
from helpers import ENVS, open_pool
from outpace.config import defaults
from outpace.config.schema import Settings
from outpace.tools.tune.space import Choices, Range, Space, read_dimensions, without_the_searched


def space_for(env, own=(), only=False, **settings):
    spec, given = open_pool(env).spec, Settings.of({"env": env, "seed": 0} | settings)
    first = defaults.resolve(given, spec, None, False)
    default = defaults.resolve(without_the_searched(given, first), spec, None, False)
    dimensions = read_dimensions(dict(own))
    return Space(given.set_values(), first, default, dimensions, only, bool(spec.images)), spec


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("CartPole-v1", "ppo"),
        (f"{ENVS}:picture_quiz", "ppo"),
        ("CartPole-v1", "impala"),
        ("Pendulum-v1", "sac"),
        ("CartPole-v1", "rainbow"),
    ],
)
def test_every_point_in_a_space_can_be_trained(env, algo):
    (space, spec), rng = space_for(env, algo=algo), np.random.default_rng(0)
    for _ in range(50):
        params = {
            key: rng.integers(len(each.values)) if isinstance(each, Choices) else each.high
            for key, each in space.dimensions.items()
        }
        settings = defaults.before_launch(space.all_settings(space.settings_at(params)))
        config = defaults.resolve(settings, spec, None, False)
        assert config.first_rollout_steps <= config.rollout_steps
    assert space.defaults() == space.first()


def test_the_space_includes_given_values_and_the_users_dimensions_replace_ours():
    own = {"gamma": 0.5, "Epochs": "1..3", "hidden": ["8x8", [4]]}
    space, _ = space_for("CartPole-v1", own, learning_rate=0.5, clip=0.25, envs=3)
    assert space.dimensions["learning_rate"] == Range(1e-4, 0.5)
    assert 0.25 in space.dimensions["clip"].values
    assert space.first()[1] == {"learning_rate": 0.5, "clip": 0.25, "gamma": 0.5}
    default = space.all_settings(space.defaults()[1])
    assert default.keys() == {"env", "seed", "envs", "gamma", "epochs", "hidden"}
    assert (default["gamma"], default["epochs"], default["hidden"]) == (0.5, 3, (8, 8))
    assert list(space_for("CartPole-v1", {"clip": "0.1..0.3"}, only=True)[0].dimensions) == ["clip"]


def test_every_trial_names_its_cnn_so_that_the_planner_does_not_choose_one():
    images = f"{ENVS}:picture_quiz"
    assert space_for(images)[0].all_settings({})["cnn"] == "small"
    assert space_for(images, cnn="nature")[0].all_settings({})["cnn"] == "nature"
    searched, _ = space_for(images, {"cnn": ["small", "large"]})
    assert searched.first()[1] == {}  # The report must not say that the user gave a CNN.
    assert searched.all_settings({})["cnn"] == "small"
    assert searched.all_settings({"cnn": "large"})["cnn"] == "large"


@pytest.mark.parametrize(
    ("pair", "problem"),
    [
        ({"lr": "1..2"}, "Did you mean 'learning_rate'"),
        ({"gamma": "0.9..2"}, "gamma in --space must be a number from 0 to 1"),
        ({"gamma": "0.9..0.5"}, "the lower first"),
        ({"hidden": "8..64"}, "is not a range"),
        ({"gamma": []}, "needs values"),
        ({"seed": [1, 2]}, "the same for every trial"),
    ],
)
def test_a_bad_space_is_a_clear_error(pair, problem):
    with pytest.raises(outpace.UsageError, match=problem):
        read_dimensions(pair)


@pytest.mark.parametrize(
    ("values", "value", "position"),
    [((0.9, 0.99, 0.995, 0.999), 0.995, 2), ((1, 4, 16), 12, 2), (((32,), (64, 64)), (64, 64), 1)],
)
def test_a_value_is_placed_at_the_nearest_choice(values, value, position):
    assert Choices(values).position_of(value) == position
