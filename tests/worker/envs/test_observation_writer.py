"""Every observed value reaches the policy, or the run stops and names the field and the fix."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

import outpace
from envs import Quiz, ScriptedEnv, TwoEnvVector, picture
from helpers import collector_for, open_pool
from outpace import OutpaceError, UsageError
from outpace.data.replay import Replay, Returns
from outpace_worker.checks.probe import Probe
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource

BYTES = Box(0, 255, (20, 24, 3), np.uint8)


class TwoAgents:
    """A PettingZoo parallel env whose two agents each have an env of their own."""

    possible_agents = agents = ("a", "b")

    def __init__(self, make):
        self.envs = {agent: make() for agent in self.agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        return {agent: env.reset()[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        steps = [self.envs[agent].step(actions[agent]) for agent in self.agents]
        return tuple(dict(zip(self.agents, part, strict=True)) for part in zip(*steps, strict=True))


def collect(env, steps=200):
    return collector_for(open_pool(env)).collect(steps)


def with_depth(t):
    image = picture(t % 2, dtype=np.float32)
    image[..., 2] = 0.2 + 0.2 * (t % 2)
    return image


LOST = {
    "negative marks": (BYTES, lambda t: picture(t % 2, bright=-1, dtype=int), "is -1.*float32"),
    "-1 to 1": (BYTES, lambda t: picture(t % 2, bright=2, dtype=float) - 1, "is -1.*float32"),
    "over 255, late": (BYTES, lambda t: picture(0, bright=200 + t, dtype=int), "is 256.*float32"),
    "0 to 1.4": (BYTES, lambda t: picture(0, bright=1.2 + t % 2 / 5, dtype=float), "float32 Box"),
    "one faint channel": (BYTES, with_depth, "most of them would be equal.*float32 Box"),
    "at times binary": (BYTES, lambda t: picture(0, bright=1 - t % 2 / 2, dtype=float), "float32"),
    "fractions for bits": (
        Box(0, 1, BYTES.shape, np.uint8),
        lambda t: picture(t % 2, bright=0.4, dtype=float),
        "from 0.0 to 0.4.*float32 Box",
    ),
    "faint": (BYTES, lambda t: picture(t % 2, bright=0.001, dtype=float), "to 0.001.*float32 Box"),
    "flat": (
        Box(0, 1, BYTES.shape, np.uint8),
        lambda t: np.full(BYTES.shape, t % 2 / 4),
        "float32",
    ),
    "large integer pixels": (
        Box(0, 2**41, BYTES.shape, np.int64),
        lambda t: 2**40 + picture(t % 2, bright=1, dtype=int),
        "Subtract a constant",
    ),
    "past float64": (
        Box(0, 2**62, (1,), np.int64),
        lambda t: np.array([2**60 + t % 2]),
        "Subtract",
    ),
    "off by three": (Discrete(3), lambda t: 3 + t % 2, "is 4, and was 3.*size or start"),
    "fractions for choices": (Discrete(3), lambda t: 0.25 + t % 2 / 2, "is 0.75, and was 0.25"),
    "choices, late": (MultiDiscrete([2, 40]), lambda t: np.array([0, t]), r"\[1\] is 41.* 40"),
    "complex": (Box(-9, 9, (1,)), lambda t: np.array([t % 2 * 1j]), "not numbers"),
}


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), TwoEnvVector, TwoAgents], ids=["one", "vector", "agents"]
)
@pytest.mark.parametrize("case", LOST)
def test_values_that_would_be_lost_stop_the_run(case, wrap):
    space, show, message = LOST[case]
    with pytest.raises(OutpaceError, match=f"observation.*{message}"):
        collect(wrap(partial(ScriptedEnv, space, show)))


@pytest.mark.parametrize("case", ["negative marks", "off by three"])
def test_a_nested_field_is_named_by_training_and_by_act(train, case):
    space, show, message = LOST[case]
    nested, message = Dict(a=Tuple([space])), rf"observation\['a'\]\[0\].*{message}"
    with pytest.raises(OutpaceError, match=message):
        train(ScriptedEnv(nested, lambda t: {"a": [show(t)]}), steps=50)
    policy = outpace.load(train(ScriptedEnv(nested, lambda _: nested.sample()), steps=8))
    with pytest.raises(UsageError, match=message):
        [policy.act({"a": [show(t)]}) for t in range(2)]


def test_one_discrete_value_out_of_range_is_distinguished_from_the_others(train):
    run = train(partial(Quiz, Discrete(2), lambda bit: bit - 1), steps=2000)
    assert [outpace.load(run).act(seen) for seen in (-1, 0)] == [0, 1]


def test_a_float_picture_that_begins_dark_is_rounded_to_bytes():
    rollout = collect(ScriptedEnv(BYTES, lambda t: picture(0, bright=1.1 + t * 0.9, dtype=float)))
    assert rollout.observations.images[0][200].max() == 181


@pytest.mark.parametrize("space", [BYTES, Box(0, 255, BYTES.shape)], ids=["bytes", "floats"])
def test_noise_in_a_constant_channel_is_not_taken_for_lost_values(space):
    def show(t):
        image = picture(t % 2, dtype=float)
        image[..., 2] = 254.9 + t % 2 * 1e-5
        return image

    assert len(collect(ScriptedEnv(space, show)).steps()) == 200


def test_bytes_in_a_space_of_floats_are_resized_as_floats():
    stripes = np.resize(np.uint8([0, 1]), (40, 40, 1))
    pool = open_pool(
        ScriptedEnv(Box(0, 255, stripes.shape), lambda _: stripes), image_size=(20, 20)
    )
    pool.reset(0)
    assert (pool.slots.current.images[0] == 0.5).all()


@pytest.mark.parametrize(("offset", "stored"), [(1.7e9, np.float64), (0.1, np.float32)])
def test_a_replay_keeps_float64_values_of_a_float32_space_apart(tmp_path, offset, stored):
    rollout = collect(ScriptedEnv(Box(0, np.inf, (1,)), lambda t: np.array([offset + t % 2])))
    replay, loaded = Replay(rollout.spec, 500), Replay(rollout.spec, 500)
    replay.add(rollout)
    replay.save(tmp_path)
    loaded.load(tmp_path)
    for each in (replay, loaded):
        sample = each.sample(64, np.random.default_rng(0), Returns(1, 0.9, np.inf))
        assert np.unique(sample.obs.vectors).tolist() == [stored(offset), stored(offset + 1)]


@pytest.mark.parametrize("declared", [np.float32, np.float64])
def test_timestamps_a_second_apart_are_distinguished_by_act_and_by_an_export(train, declared):
    times = 1.7e9 + np.arange(2)[:, None]
    run = train(partial(Quiz, Box(0, np.inf, (1,), declared), times.__getitem__), steps=2000)
    outpace.export(run, "policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": times})
    assert actions.tolist() == [outpace.load(run).act(time) for time in times] == [0, 1]


@pytest.mark.parametrize(
    ("space", "show", "message"),
    [
        (Box(-128, 127, (1,), np.int8), lambda t: np.array([120 + t]), "holds 128.*would be -128"),
        (Box(0, 255, (1,), np.uint8), lambda t: np.array([5 - t]), "holds -1.*would be 255"),
        (Box(0, np.inf, (1,)), lambda t: np.array([1.7e9 + t % 2]), "Declare a float64"),
    ],
)
def test_outpace_vector_does_not_change_values_to_fit(space, show, message):
    envs = outpace.vector(partial(ScriptedEnv, space, show), 1)
    try:
        envs.reset()
        with pytest.raises((ValueError, OutpaceError), match=f"Env 0's observation.*{message}"):
            [envs.step(np.zeros(1, int)) for _ in range(50)]
    finally:
        envs.close()


@pytest.mark.parametrize("text", [Text(9), gymnasium.Space(dtype=str)], ids=["Text", "its own"])
def test_a_text_part_is_left_out_with_a_note(train, capsys, text):
    space = Dict(mission=text, bit=Discrete(2))
    env = partial(Quiz, space, lambda bit: {"mission": "go", "bit": bit})
    run = train(env, steps=2000, quiet=False)
    assert "observation['mission']: text, left out" in capsys.readouterr().err
    policy = outpace.load(run)
    assert [policy.act({"mission": "go", "bit": 0}), policy.act({"bit": 1})] == [0, 1]
    assert [port["name"] for port in outpace.export(run, "a.onnx").note["inputs"]] == [
        "observation.bit"
    ]
    with pytest.raises(UsageError, match="only text"):
        train(ScriptedEnv(Text(9), str))


def test_a_text_that_changes_gives_a_warning_even_in_a_quiet_run(train, capsys):
    space = Dict(mission=Text(9), bit=Discrete(2))
    train(ScriptedEnv(space, lambda t: {"mission": str(t // 5), "bit": 0}), steps=20)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "observation['mission'] changes" in warning


def test_minigrid_trains_as_it_is_registered(train):
    run = train("minigrid:MiniGrid-DoorKey-5x5-v0", steps=64)
    observation, _ = gymnasium.make("MiniGrid-DoorKey-5x5-v0").reset(seed=0)
    assert outpace.load(run).act(observation) in range(7)


MASKED = Dict(t=Box(0, np.inf, (1,)), gear=Discrete(2), action_mask=Box(0, 1, (2,)))


def masked(t, gear=0):
    return {"t": [t], "gear": gear, "action_mask": [1, 1]}


@pytest.mark.parametrize("last", [None, {}, masked(np.nan), masked(None), masked(0, gear=7)])
@pytest.mark.parametrize("wrap", [lambda make: make(), TwoAgents], ids=["one", "agents"])
def test_a_terminated_step_needs_no_observation(wrap, last, caplog):
    rollout = collect(wrap(partial(ScriptedEnv, MASKED, masked, "terminated", last)), 24)
    endings = np.flatnonzero(rollout["terminated"])
    vectors = rollout.observations.vector
    assert len(endings) == 6
    assert np.array_equal(vectors[rollout["successor"][endings]], vectors[endings])
    assert not caplog.records


def test_a_missing_final_observation_is_not_mistaken_for_shared_state():
    env = partial(ScriptedEnv, Discrete(2), lambda _: 0, "terminated")
    with closing(EnvFactory(EnvSource(env, {}), Preprocessing(), seed=0)) as env_factory:
        assert Probe(env_factory, lambda _: None).sharing(np.inf, threads=False) == INDEPENDENT


def test_a_truncated_step_needs_its_observation():
    with pytest.raises(OutpaceError, match="truncated step has no observation"):
        collect(ScriptedEnv(Discrete(2), lambda _: 0, "truncated"))


@pytest.mark.parametrize(("bright", "warnings"), [(0.8, 1), (203.9, 0)])
def test_floats_in_a_byte_image_keep_their_brightness(caplog, bright, warnings):
    show = partial(picture, bright=bright, dtype=np.float32)
    pool = open_pool(lambda: Quiz(Box(0, 255, (20, 24, 3), np.uint8), show), 2)
    pool.reset(0)
    assert pool.slots.current.images[0].max() == 204
    assert len(caplog.records) == warnings
