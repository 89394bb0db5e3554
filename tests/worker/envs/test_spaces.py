"""Specs, action scaling, image preprocessing and statistics."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

from envs import Anything
from helpers import collector_for, open_pool
from outpace import UsageError
from outpace.data.normalize import Moments
from outpace_worker.envs.images import resize, resize_with_numpy, to_stored
from outpace_worker.envs.spaces import read_spec
from outpace_worker.spec import Spec

shapes = st.sampled_from([(), (1,), (3,), (1, 1), (2, 3)])
arrays = st.sampled_from([(1,), (3,), (2, 2)])
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, arrays),
    arrays.map(lambda s: spaces.MultiDiscrete(np.full(s, 3), start=np.full(s, -1))),
    st.builds(
        lambda low, reach, shape, dtype: spaces.Box(dtype(low), dtype(low + reach), shape, dtype),
        st.floats(-60, 60),
        st.floats(1, 60),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.int64]),
    ),
    shapes.map(lambda shape: spaces.Box(-np.inf, np.inf, shape)),
)
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text("ab.", max_size=2), inner, min_size=1, max_size=3).map(
            spaces.Dict
        )
    ),
    max_leaves=5,
)


@given(any_space, any_space, st.booleans())
def test_any_spaces_give_valid_actions_and_a_spec_that_survives_json(
    observation_space, action_space, batched
):
    def make():
        env = Anything()
        env.observation_space, env.action_space = observation_space, action_space
        return env

    pool = open_pool(VectorWrapper(SyncVectorEnv([make] * 2)) if batched else make, 2)
    assert len(collector_for(pool).collect(20).steps()) >= 20  # The env checks each action.
    assert Spec.from_json(json.loads(json.dumps(pool.spec.to_json(), allow_nan=False))) == pool.spec


@pytest.mark.parametrize(
    ("shape", "dtype", "stored"),
    [
        ((84, 60, 3), np.uint8, (84, 60, 3)),
        ((3, 84, 60), np.uint8, (84, 60, 3)),
        ((84, 60), np.uint8, (84, 60, 1)),
        ((1, 84, 60), np.float32, (84, 60, 1)),
        ((4, 84, 60, 3), np.uint8, (84, 60, 12)),
        ((4, 3, 84, 60), np.float64, (84, 60, 12)),
        ((7, 7, 3), np.uint8, None),
        ((20, 20), np.float32, None),
        ((1000,), np.uint8, None),
    ],
)
def test_images_are_recognised_and_stored_channels_last(shape, dtype, stored):
    spec = read_spec(spaces.Box(0, 255, shape, dtype), spaces.Discrete(2))
    assert [field.stored_shape for field in spec.images] == ([stored] if stored else [])
    for field in spec.images:
        row, column = (np.indices(shape)[field.axes.index(axis)] for axis in "HW")
        image = to_stored((row + 2 * column).astype(field.stored_dtype), field)
        assert image.shape == stored
        assert (image[50, 7] == 64).all()


@given(st.integers(8, 70), st.integers(8, 70), st.integers(1, 6), st.sampled_from([1, 2, 1.7]))
def test_resizing_is_the_same_with_and_without_opencv(height, width, channels, factor):
    shape = (int(height * factor), int(width * factor), channels)
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with_numpy, with_opencv = resize_with_numpy(image, height, width), resize(image, height, width)
    assert np.abs(with_numpy.astype(int) - with_opencv).max() <= 1


def test_image_size_shrinks_every_image_by_averaging():
    space = spaces.Dict(rgb=spaces.Box(0, 255, (3, 32, 48), np.uint8), d=spaces.Box(0, 9, (32, 48)))
    env = Anything(space)
    pool = open_pool(env, image_size=(8, 12))
    stripes = np.tile([0, 2.5], (32, 24))
    env.reset = lambda **_: ({"rgb": np.uint8([stripes * 80] * 3), "d": stripes}, {})
    pool.reset(0)
    depth, rgb = pool.slots.current.images
    assert np.array_equal(depth, np.full((1, 8, 12, 1), 1.25))
    assert np.array_equal(rgb, np.full((1, 8, 12, 3), 100))


@pytest.mark.parametrize(
    ("space", "text"),
    [
        (spaces.Discrete(3), "Discrete(3)"),
        (spaces.Discrete(3, start=-1), "Discrete(3, start=-1)"),
        (spaces.MultiDiscrete([6, 6, 6]), "MultiDiscrete([6, 6, 6])"),
        (spaces.MultiDiscrete([2, 3], start=[0, 1]), "MultiDiscrete([2, 3], start=[0, 1])"),
        (spaces.MultiBinary(4), "MultiBinary(4)"),
        (spaces.Box(np.float32([0, 0]), np.float32([0.1, 2])), "Box(0, [0.1, 2], (2,), float32)"),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), "Box(0, 255, (16, 16, 3), uint8)"),
    ],
)
def test_a_mismatch_names_each_space_in_gymnasiums_notation(space, text):
    policy, env = (read_spec(each, spaces.Discrete(2)) for each in (spaces.Discrete(9), space))
    expected = f"the policy has observation as Discrete(9), but the env has observation as {text}"
    assert policy.mismatch(env) == expected


def test_an_unsupported_space_is_named():
    with pytest.raises(UsageError, match=r"observation_space\['path'\] is a Sequence.*Wrap"):
        read_spec(spaces.Dict(path=spaces.Sequence(spaces.Discrete(2))), spaces.Discrete(2))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_statistics_gathered_in_parts_are_those_of_the_whole(sizes):
    samples = np.random.default_rng(0).normal([0, 1e6], [1, 0.01], (sum(sizes), 2))
    moments = Moments.unknown(2)
    for rows in np.split(np.arange(len(samples)), np.cumsum(sizes)[:-1]):
        moments = moments.including(samples, rows)
    assert moments.mean == pytest.approx(samples.mean(0))
    assert moments.variance == pytest.approx(samples.var(0), rel=1e-6)
