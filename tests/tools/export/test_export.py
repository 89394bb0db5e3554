"""An exported policy acts on raw observations as the loaded one does."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import outpace
from helpers import cli
from standins.unity_inference import ModelRunner

FAR = Box(1e6, 1e6 + 1, (2,), np.float64)  # Float32 could not tell its values apart.
VECTOR, PUSH = Box(-3, 5, (4,)), Box(np.float32([-1, 2]), np.float32([1, 9]))
PARTS = Dict(
    far=FAR, pick=MultiDiscrete([2, 3], start=[1, -1]), rest=Tuple([MultiBinary(2), VECTOR])
)
HYBRID = Dict(pick=MultiDiscrete([3, 2], start=[4, 0]), push=PUSH, whole=Box(0, 20, (), np.int64))
RGB, DEPTH = Box(0, 255, (48, 60, 3), np.uint8), Box(0, 9, (1, 48, 60))
CAMERAS = Dict(rgb=RGB, depth=DEPTH, state=VECTOR)
STEPS, EPISODE = 24, 8
slow = pytest.mark.integration


class Random(gymnasium.Env):
    def __init__(self, observed, acted, choices=0):
        self.observation_space, self.action_space, self._choices = observed, acted, choices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[::4]

    def step(self, action):
        mask = self.np_random.random(self._choices) < 0.6
        mask[-1:] = mask[:1] = True
        observation, info = self.observation_space.sample(), {"action_mask": mask}
        if "action_mask" in getattr(self.observation_space, "spaces", ()):
            observation, info = observation | info, {}
        return observation, self.np_random.random(), False, False, info if self._choices else {}


class Patchwork(Random):
    """Large patches of black and white. Fine noise shrinks to grey, and gives one action only."""

    def step(self, action):
        noise, *rest = super().step(action)
        patches = (noise[:7, :8, :1] > 127).repeat(30, 0).repeat(20, 1)
        return np.where(patches, noise // 4 + 192, noise // 4), *rest


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 8, 8)

    def forward(self, obs):
        return torch.cat([self.conv(obs["rgb"]).flatten(1).tanh(), obs["state"]], 1)


def perturbed(run):
    """The run's policy with weights that are far from zero, so that every input matters."""
    policy, rng = outpace.load(run), np.random.default_rng(0)
    weights = {
        name: w + rng.normal(0, 0.7 / np.sqrt(w[0].size + 8), w.shape).astype(np.float32)
        for name, w in policy._snapshot.weights.items()
    }
    snapshot = replace(policy._snapshot, weights=weights)
    return outpace.Agent(replace(policy._whole, snapshot=snapshot), None, sample=False)


def leaves(value, name):
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in items for k, v in leaves(part, f"{name}.{key}").items()}


def played(policy, env):
    """Steps of several episodes: whether one begins, the observation, the mask and the action."""
    env.reset(seed=0)
    env.observation_space.seed(0)
    for step in range(STEPS):
        observation, *_, info = env.step(None)
        if step % EPISODE == 0:
            policy.reset()
        mask = info.get("action_mask")
        yield step % EPISODE == 0, observation, mask, policy.act(observation, mask=mask)


def assert_acts_alike(policy, env, tolerance=1e-4):
    """Two episodes at a time, one of them twice, which shows that the batch is free."""
    note = outpace.export(policy, "policy.onnx").note
    session, actions_seen = onnxruntime.InferenceSession("policy.onnx"), set()
    inputs = {port["name"]: port for port in note["inputs"]}
    state = {}
    for begins, observation, mask, action in played(policy, env):
        if begins and "state" in inputs:
            state = {"state": np.zeros((2, inputs["state"]["shape"][1]), np.float32)}
        given = leaves(observation, "observation") | ({} if mask is None else {"action_mask": mask})
        feed = {k: np.stack([x, x]).astype(inputs[k]["dtype"]) for k, x in given.items()}
        names = [port["name"] for port in note["outputs"]]
        outputs = dict(zip(names, session.run(names, feed | state), strict=True))
        state = {"state": outputs.pop("next_state")} if state else {}
        expected = leaves(action, "action")
        assert outputs.keys() == expected.keys()
        for name, part in expected.items():
            assert (outputs[name].dtype, outputs[name].shape) == (part.dtype, (2, *part.shape))
            np.testing.assert_allclose(outputs[name][1], part, atol=tolerance)
        actions_seen.add(str(action))
    assert len(actions_seen) > 1


CASES = {
    "compiled": (PARTS, HYBRID, 5, {}),
    "raw": (VECTOR, Discrete(5, start=-2), 0, {"normalize": False, "algo": "impala"}),
    "stacked and delayed": (PARTS, HYBRID, 0, {"frame_stack": 3, "action_delay": 1}),
    "memory and masks": (VECTOR, HYBRID, 5, {"recurrent": True, "frame_stack": 2}),
    "observed mask": (Dict(action_mask=MultiBinary(6), x=VECTOR), Discrete(6), 6, {}),
    "sac": (VECTOR, PUSH, 0, {"algo": "sac", "learning_starts": 32}),
    "rainbow": (VECTOR, Discrete(6), 6, {"algo": "rainbow", "learning_starts": 32}),
    "branches": (VECTOR, MultiDiscrete([3, 2]), 5, {"algo": "rainbow", "learning_starts": 32}),
    "resized": (CAMERAS, PUSH, 0, {"image_size": [17, 23], "frame_stack": 2}),
    "halved": (RGB, PUSH, 0, {"image_size": [24, 30], "algo": "sac", "learning_starts": 32}),
    "enlarged": (DEPTH, PUSH, 0, {"image_size": [40, 64], "backend": "torch"}),
    "grid": (Dict(a=VECTOR, b=Box(0, 9, (2, 6, 6), np.uint8)), PUSH, 0, {"frame_stack": 2}),
    "large": (RGB, PUSH, 0, {"cnn": "large"}),
    "encoder": (Dict(rgb=RGB, state=VECTOR), PUSH, 0, {"encoder": Encoder}),
}


@pytest.mark.parametrize("case", CASES)
def test_actions_on_raw_observations_are_those_of_the_loaded_policy(case, train):
    *spaces, settings = CASES[case]
    run = train(lambda: Random(*spaces), steps=64, envs=1, hidden=[16], **settings)
    # A resized pixel that falls halfway between two bytes may round to either.
    assert_acts_alike(perturbed(run), Random(*spaces), 1e-2 if "image_size" in settings else 1e-4)


@slow
def test_an_atari_policy_takes_the_screen(train):
    policy = perturbed(train("ALE/Pong-v5", steps=64, envs=1))
    assert_acts_alike(policy, Patchwork(Box(0, 255, (210, 160, 3), np.uint8), None))


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_unity_format_has_what_its_loader_checks(is_recurrent, train):
    camera, grid = (Box(0, 255, (3, side, side), np.uint8) for side in (20, 7))
    sensors = {"obs_2": camera, "obs_3": grid, "obs_4": Box(0, 1, (2, 6, 6))}
    observed = Dict({f"obs_{i}": VECTOR for i in range(11)} | sensors)
    acted = Dict(continuous=Box(-1, 1, (2,)), discrete=MultiDiscrete([3, 2]))
    settings = {"recurrent": True, "memory_size": 8} if is_recurrent else {}
    policy = perturbed(train(lambda: Random(observed, acted, 5), steps=64, envs=1, **settings))
    outpace.export(policy, "brain.onnx", format="unity")
    model, session = onnx.load("brain.onnx"), onnxruntime.InferenceSession("brain.onnx")
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    assert [entry.version for entry in model.opset_import] == [9]
    assert not {"GRU", "LSTM", "Loop", "If"} & {node.op_type for node in model.graph.node}
    for name, value in {
        "version_number": [3],
        "memory_size": [8 * is_recurrent],
        "continuous_action_output_shape": [2],
        "discrete_action_output_shape": [[3, 2]],
    }.items():
        assert (constants[name].tolist(), constants[name].dtype) == (value, np.float32)
    assert {port.type for port in session.get_inputs()} == {"tensor(float)"}
    for begins, observation, mask, action in played(policy, Random(observed, acted, 5)):
        if begins:
            state = {"recurrent_in": np.zeros((1, 1, 8), np.float32)} if is_recurrent else {}
        sensed = observation | {name: observation[name] / 255 for name in ("obs_2", "obs_3")}
        sensed["action_masks"] = mask
        feed = {name: np.float32(x)[None] for name, x in sensed.items()}
        names = [port.name for port in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, feed | state), strict=True))
        state = {"recurrent_in": outputs["recurrent_out"]} if is_recurrent else {}
        for kind in ("continuous", "discrete"):
            for name in (f"{kind}_actions", f"deterministic_{kind}_actions"):
                np.testing.assert_allclose(outputs[name], [action[kind]], atol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"recurrent": True, "memory_size": 8}, {"frame_stack": 3}, {"action_delay": 1}]
)
def test_in_unity_every_episode_begins_with_a_zero_state(settings, train):
    policy = perturbed(train(lambda: Random(VECTOR, PUSH), steps=64, envs=1, **settings))
    outpace.export(policy, "brain.onnx", format="unity")
    unity, episodes = ModelRunner("brain.onnx"), np.random.default_rng(0).random((4, 5, 4))
    episodes[1, 2] = episodes[2, :3] = 0  # Real observations that look like an ending's row.
    for number, episode in enumerate(episodes.astype(np.float32)):
        policy.reset()
        ending = [(7, None)] if number else []
        if number in (1, 2):  # The last episode asks for its first action in the ending's batch.
            unity.decide([ending.pop()])
        for observation in episode:
            actions = unity.decide([*ending, (7, {"obs_0": observation})])["continuous_actions"]
            np.testing.assert_allclose(actions[-1], policy.act(observation), atol=1e-4)
            ending = []


def test_the_command_prints_how_to_call_the_file_and_stores_that_in_it(train):
    run = train("CartPole-v1", steps=64, action_repeat=3)
    done = cli("export", run.path, "--out", "new/folder/policy.onnx", "--checkpoint", "64")
    assert "observation, float32 [batch, 4]" in done.stdout
    assert "Action repeat 3." in done.stdout
    (entry,) = onnx.load("new/folder/policy.onnx").metadata_props
    note = json.loads(entry.value)
    assert ([port["name"] for port in note["inputs"]], note["action_repeat"]) == (
        ["observation"],
        3,
    )
    for out, options, message in (
        (run.path / "config.yaml", {}, "ends in .onnx"),
        ("policy.onnx", {"format": "tflite"}, "onnx or unity"),
        (run.path / "config.yaml/policy.onnx", {}, "Cannot write"),
    ):
        with pytest.raises(outpace.UsageError, match=message):
            outpace.export(run, out, **options)


def test_an_encoder_that_branches_on_its_input_is_refused(train):
    class Branching(torch.nn.Module):
        def forward(self, obs):
            return obs * 2 if obs.sum() > 0 else obs.abs()

    run = train("CartPole-v1", envs=1, steps=8, encoder=Branching(), normalize=False)
    with pytest.raises(outpace.OutpaceError, match="branches on the values"):
        outpace.export(outpace.load(run, encoder=Branching()), "policy.onnx")
