"""Observations that are a set of entities, or a goal."""

import numpy as np
import onnxruntime
import pytest
import torch

import outpace
from envs import Tiles
from outpace.nn.pytorch import TorchNetwork

KEYS = {"entity_keys": ["tiles"], "goal_keys": ["goal"]}


def test_a_set_is_read_in_any_order_and_at_any_place(train):
    policy = outpace.load(train(Tiles, steps=16_000, critic_only=["answer"], **KEYS), sample=False)
    env, rng = Tiles(), np.random.default_rng(0)
    seen = [env.reset(seed=seed)[0] for seed in range(200)]
    moved = [obs | {"tiles": rng.permutation(obs["tiles"])} for obs in seen]
    assert list(map(policy.value, moved)) == pytest.approx(list(map(policy.value, seen)), abs=1e-4)
    actions = list(map(policy.act, moved))
    assert np.mean(np.equal(actions, [obs["answer"] for obs in seen])) > 0.9
    outpace.export(policy, "a.onnx", format="unity")
    inputs = {
        "obs_0": np.float32([[obs["goal"]] for obs in moved]),
        "obs_1": np.stack([obs["tiles"] for obs in moved]),
        "action_masks": np.ones((200, 2), np.float32),
    }
    (exported,) = onnxruntime.InferenceSession("a.onnx").run(["discrete_actions"], inputs)
    assert exported.ravel().tolist() == actions


@pytest.mark.parametrize("settings", [{"algo": "sac", "frame_stack": 2}, {"recurrent": True}])
def test_what_only_the_critic_sees_does_not_reach_the_actor_through_them(train, settings):
    run = train(Tiles, steps=1200, critic_only=["answer"], **KEYS, **settings)
    policy, obs = outpace.load(run), Tiles().reset(seed=0)[0]
    net = TorchNetwork(policy._network, "cpu")
    net.load_weights(policy._snapshot.weights)
    inputs = torch.rand(1, 16 * policy._network.spec.frame_stack).repeat(2, 1)
    inputs[1, :2] += 1
    first, second = net.seen_by_actor(net.encoder(inputs, []))
    assert torch.equal(first, second)
    assert policy.act(obs) in (0, 1)


def test_a_part_that_is_no_set_is_refused(train):
    with pytest.raises(outpace.UsageError, match="must be a Box with a row for each entity"):
        train(Tiles, steps=10, entity_keys=["goal"])
