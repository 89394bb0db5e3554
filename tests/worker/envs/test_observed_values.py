"""What an env observes reaches the policy, or the run stops with the field and the fix."""

import warnings
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import outpace
from envs import Counter, Quiz, picture
from helpers import collector_for, open_pool
from outpace import OutpaceError, UsageError
from outpace.data.replay import Replay

BYTES = Box(0, 255, (20, 24, 3), np.uint8)


class Script(gymnasium.Env):
    """Observes `show(t)` at its step t, and `last` as each episode of four steps ends."""

    action_space = Discrete(2)

    def __init__(self, space, show, ending=None, last=None):
        self.observation_space, self.show, self.ending, self.last = space, show, ending, last
        self.t = 0

    def reset(self, *, seed=None, options=None):
        return self.show(self.t), {}

    def step(self, action):
        self.t += 1
        if self.ending and self.t % 4 == 0:
            return self.last, 1.0, self.ending == "terminated", self.ending == "truncated", {}
        return self.show(self.t), 1.0, False, False, {}


class Pair:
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


class Batch:
    """A vector env of two copies that leaves their observations' dtype alone."""

    num_envs = 2

    def __init__(self, make, join=np.stack):
        self.envs, self.join = [make(), make()], join
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, seed=None, options=None):
        return self.join([env.reset()[0] for env in self.envs]), {}

    def step(self, actions):
        *parts, _ = zip(*(env.step(0) for env in self.envs), strict=True)
        return *(self.join(list(part)) for part in parts), {}


def collected(env, steps=200):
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
    "a vast grid": (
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
    "wrap", [lambda make: make(), Batch, Pair], ids=["one", "vector", "agents"]
)
@pytest.mark.parametrize("case", LOST)
def test_values_that_would_be_lost_stop_the_run(case, wrap):
    space, show, message = LOST[case]
    with pytest.raises(OutpaceError, match=f"observation.*{message}"):
        collected(wrap(partial(Script, space, show)))


@pytest.mark.parametrize("case", ["negative marks", "off by three"])
def test_a_nested_field_is_named_by_training_and_by_act(train, case):
    space, show, message = LOST[case]
    nested, message = Dict(a=Tuple([space])), rf"observation\['a'\]\[0\].*{message}"
    with pytest.raises(OutpaceError, match=message):
        train(Script(nested, lambda t: {"a": [show(t)]}), steps=50)
    policy = outpace.load(train(Script(nested, lambda _: nested.sample()), steps=8))
    with pytest.raises(UsageError, match=message):
        [policy.act({"a": [show(t)]}) for t in range(2)]


def test_one_choice_out_of_range_is_told_from_the_rest(train):
    run = train(partial(Quiz, Discrete(2), lambda bit: bit - 1), steps=2000)
    assert [outpace.load(run).act(seen) for seen in (-1, 0)] == [0, 1]


def test_a_float_picture_that_begins_dark_is_rounded_to_bytes():
    rollout = collected(Script(BYTES, lambda t: picture(0, bright=1.1 + t * 0.9, dtype=float)))
    assert rollout.observations.images[0][200].max() == 181


@pytest.mark.parametrize("space", [BYTES, Box(0, 255, BYTES.shape)], ids=["bytes", "floats"])
def test_noise_in_a_constant_channel_is_not_taken_for_lost_values(space):
    def show(t):
        image = picture(t % 2, dtype=float)
        image[..., 2] = 254.9 + t % 2 * 1e-5
        return image

    assert len(collected(Script(space, show)).steps()) == 200


def test_bytes_in_a_space_of_floats_are_resized_as_floats():
    stripes = np.resize(np.uint8([0, 1]), (40, 40, 1))
    pool = open_pool(Script(Box(0, 255, stripes.shape), lambda _: stripes), image_size=(20, 20))
    pool.reset(0)
    assert (pool.slots.current.images[0] == 0.5).all()


@pytest.mark.parametrize(("offset", "stored"), [(1.7e9, np.float64), (0.1, np.float32)])
def test_a_replay_keeps_float64_values_of_a_float32_space_apart(tmp_path, offset, stored):
    rollout = collected(Script(Box(0, np.inf, (1,)), lambda t: np.array([offset + t % 2])))
    replay, loaded = Replay(rollout.spec, 500), Replay(rollout.spec, 500)
    replay.add(rollout)
    replay.save(tmp_path)
    loaded.load(tmp_path)
    for each in (replay, loaded):
        sample = each.sample(64, np.random.default_rng(0), 1, 0.9, np.inf)
        assert np.unique(sample.before.vectors).tolist() == [stored(offset), stored(offset + 1)]


@pytest.mark.parametrize("declared", [np.float32, np.float64])
def test_times_a_second_apart_are_told_apart_by_act_and_by_an_export(train, declared):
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
    envs = outpace.vector(partial(Script, space, show), 1)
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
        train(Script(Text(9), str))


def test_a_text_that_changes_is_warned_of_even_in_a_quiet_run(train, capsys):
    space = Dict(mission=Text(9), bit=Discrete(2))
    train(Script(space, lambda t: {"mission": str(t // 5), "bit": 0}), steps=20)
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
@pytest.mark.parametrize("wrap", [lambda make: make(), Pair], ids=["one", "agents"])
def test_a_terminated_step_needs_no_observation(wrap, last, caplog):
    rollout = collected(wrap(partial(Script, MASKED, masked, "terminated", last)), 24)
    endings = np.flatnonzero(rollout["terminated"])
    vectors = rollout.observations.vector
    assert len(endings) == 6
    assert np.array_equal(vectors[rollout["successor"][endings]], vectors[endings])
    assert not caplog.records


def test_the_planner_does_not_take_a_missing_last_observation_for_shared_state(train):
    env = partial(Script, Discrete(2), lambda _: 0, "terminated")
    assert train(env, steps=64, plan="auto", envs=2, deterministic=True).mean_return == 4


def test_a_truncated_step_needs_its_observation():
    with pytest.raises(OutpaceError, match="truncated step has no observation"):
        collected(Script(Discrete(2), lambda _: 0, "truncated"))


class OnDevice(torch.Tensor):
    """As a GPU's tensor, which NumPy cannot read until it has been moved."""

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __array__(self, *args, **kwargs):
        self.numpy()

    def cpu(self):
        return self.as_subclass(torch.Tensor)


TENSORS = {
    "gradient": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True) * 1,
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "device": lambda x: torch.tensor(x, dtype=torch.float32).as_subclass(OnDevice),
}


class Model(Counter):
    def __init__(self, kind):
        super().__init__()
        self.tensor = TENSORS[kind]

    def reset(self, *, seed=None, options=None):
        return [self.tensor(x) for x in super().reset()[0]], {}

    def step(self, action):
        *parts, info = super().step(action)
        info = {"success": self.tensor(1.0), "action_mask": self.tensor([0, 1, 1])}
        return *(self.tensor(np.float64(part)) for part in parts), info


@pytest.mark.parametrize("kind", TENSORS)
def test_tensors_are_read_wherever_an_env_returns_them(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        collector = collector_for(open_pool(partial(Model, kind)))
        rollout = collector.collect(6)
    assert [(e.reward, e.info) for e in collector.take_episodes()] == [(6, {"success": 1})] * 2
    assert rollout.observations.vector[:4, 2].tolist() == [0, 1, 2, 3]
    assert (rollout["terminated"].sum(), rollout["truncated"].sum()) == (1, 1)
    assert rollout.invalid_actions[1].tolist() == [True, False, False]


@pytest.mark.parametrize("kind", TENSORS)
def test_a_vector_env_may_return_tensors(kind):
    make = partial(Script, BYTES, lambda t: picture(0, bright=t, dtype=float))
    rollout = collected(Batch(make, lambda parts: TENSORS[kind](np.stack(parts))), 8)
    assert rollout.observations.images[0][:10, 0, 0, 0].tolist() == [t // 2 for t in range(10)]
    assert rollout["reward"].sum() == 8


def test_tensors_with_a_gradient_survive_a_delayed_action_and_outpace_vector(train):
    def make():
        return Script(Box(0, 9, (1,)), lambda _: TENSORS["gradient"]([3]))

    assert train(make, steps=8, envs=1, action_delay=1).steps >= 8
    envs = outpace.vector(make, 1)
    try:
        assert envs.reset()[0].tolist() == envs.step([0])[0].tolist() == [[3]]
    finally:
        envs.close()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((torch.zeros(1, device="meta"), 0.0, False, False, {}), r"cannot read what step\(\)"),
        (([0], 0.0, np.zeros(2, bool), False, {}), "terminated or truncated is.*one bool"),
    ],
)
def test_an_error_in_reading_a_result_is_not_called_the_envs(result, message):
    env = Script(Box(0, 9, (1,)), lambda _: [0])
    env.step = lambda _: result
    with pytest.raises(OutpaceError, match=message) as caught:
        collected(env)
    assert "raised" not in str(caught.value)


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
    rollout = collected(VectorWrapper(SyncVectorEnv([Counter] * 2, autoreset_mode="SameStep")))
    cut, vectors = np.flatnonzero(rollout["truncated"]), rollout.observations.vector
    assert len(cut)
    assert np.array_equal(vectors[rollout["successor"][cut]], vectors[cut])


@pytest.mark.parametrize(("given", "lengths"), [(-1, set()), (None, {5}), (7, {7})])
def test_max_episode_steps_means_what_it_does_to_gymnasium(monkeypatch, given, lengths):
    endless = partial(Script, Discrete(2), lambda _: 0)
    spec = gymnasium.envs.registration.EnvSpec("Limited-v0", endless, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, "Limited-v0", spec)
    collector = collector_for(open_pool("Limited-v0", args={"max_episode_steps": given}))
    collector.collect(30)
    assert {episode.length for episode in collector.take_episodes()} == lengths
    for wrong in (0, -2, 2.5, "many"):
        with pytest.raises(UsageError, match="-1 for no limit"):
            open_pool("Limited-v0", args={"max_episode_steps": wrong})
