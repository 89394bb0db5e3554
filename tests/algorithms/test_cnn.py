"""The built-in CNNs: the compiled code agrees with PyTorch, and no pixel is lost."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import outpace
from backends import assert_close
from envs import Anything, Quiz, stripes
from helpers import PPO_SETTINGS, collector_for, open_pool, same_arrays
from off_policy_cases import make_case, run_update
from outpace.algorithms.centering import centered
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.algorithms.on_policy_parallel import CompiledCnnBackend
from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend
from outpace.algorithms.ppo import ppo
from outpace.algorithms.sac.compiled import CompiledSAC
from outpace.algorithms.sac.head import ATOMS
from outpace.nn.compiled.policy import CompiledPolicy
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork, TorchPolicy
from outpace.planner.synthetic import perturbed_snapshot
from outpace.utils.threads import Cores
from outpace_worker.envs.spaces import read_spec


def image(*shape):
    return Box(0, 255, shape, np.uint8)


SENSORS = Dict(rgb=image(17, 22, 3), depth=Box(0, 50, (33, 32)), speed=Box(-1, 1, (3,)))
BOARDS = Dict(a=Discrete(3), b=MultiBinary((2, 13, 12)), c=image(16, 16, 1), d=image(5, 6))
CASES = {
    "whole patches": (image(48, 48, 3), "small", 1),
    "padded and deep": (image(101, 130, 1), "small", 2),
    "sensors": (SENSORS, "small", 3),
    "overlapping patches": (image(50, 61, 2), "large", 1),
    "a grid": (image(7, 7, 3), "small", 1),
    "grids and a camera": (BOARDS, "small", 2),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    observations, cnn, stack = request.param
    pool = open_pool(lambda: Anything(observations), 3, frame_stack=stack)
    network, rollout = NetworkSpec(pool.spec, (9,), cnn=cnn), collector_for(pool).collect(80)
    snapshot = perturbed_snapshot(TorchNetwork(network, "cpu", 0).weights(), network, True)
    normalizer = snapshot.normalizer.with_observations(rollout, rollout.steps())
    snapshot = replace(snapshot, normalizer=normalizer)
    for images in rollout.observations.images:
        if images.dtype == np.float32:
            images[::5, 3, 4] = 1e6  # Far enough out to be compressed.
    policy = CompiledPolicy(network, rollout.size, seed=1)
    policy.load(snapshot)
    policy.act(rollout, 0, rollout.size)
    return network, snapshot, rollout


def test_both_policies_give_the_same_actions_and_values(case):
    network, snapshot, rollout = case
    results = []
    for policy in (CompiledPolicy(network, 70, 5), TorchPolicy(network, 70, 5, "cpu")):
        policy.load(snapshot)
        actions = policy.act(rollout, 10, 80).copy()
        results.append({"action": actions, "value": policy.values(rollout, 10, 80)})
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(("cores", "max_grad_norm"), [(1, 1e9), (3, 0.01)])
def test_both_on_policy_learners_find_the_same_gradient(case, cores, max_grad_norm):
    network, snapshot, rollout = case
    one_step = {"epochs": 1, "minibatch": len(rollout.steps()), "max_grad_norm": max_grad_norm}
    config, found = replace(PPO_SETTINGS, **one_step), []
    compiled = CompiledCnnBackend(network, config, Cores(cores, cores), cores)
    pytorch = OnPolicyTorchBackend(network, config, "cpu", Cores(1, 1))
    assert same_arrays(compiled.weights(), pytorch.weights())
    for backend in (compiled, pytorch):
        learner = OnPolicyLearner(ppo.update, config, backend, snapshot.normalizer)
        learner.restore(snapshot, None)
        learner.observe(rollout)
        found.append(learner.step(1.0))
    assert found[0] == pytest.approx(found[1], rel=1e-3, abs=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    assert all(np.abs(moment).max() > 0 for moment in compiled.optimizer_state().values())
    assert_close(compiled.optimizer_state(), pytorch.optimizer_state(), 1e-3)


@pytest.mark.parametrize(
    ("observations", "shift", "minibatch", "cores"),
    [(SENSORS, 3, 70, 1), (image(18, 19, 2), 25, 40, 2), (BOARDS, 0, 5, 1)],
)
def test_both_of_sacs_back_ends_find_the_same_gradient(observations, shift, minibatch, cores):
    case = make_case("sac", observations=observations, image_shift=shift, minibatch=minibatch)
    for critic in case.model.online:
        critic[-1].bias.data[:] = torch.linspace(-0.1, 0.1, ATOMS)
    pytorch, compiled = case.backend, CompiledSAC(case.network, case.config, Cores(cores, cores))
    compiled.restore(pytorch.weights(), pytorch.optimizer_state())
    expected, case.backend = run_update(case, 1), compiled
    assert run_update(case, 1) == pytest.approx(expected, rel=1e-4)
    assert np.abs(compiled.optimizer_state()["mean.encoder.cnns.0.layers.0.weight"]).max() > 0
    assert_close(compiled.optimizer_state(), pytorch.optimizer_state(), 1e-3)


@pytest.mark.parametrize("cnn", ["small", "large"])
@pytest.mark.parametrize("shape", [(16, 16), (17, 300), (49, 51), (84, 84), (239, 321)])
def test_every_pixel_reaches_the_features(shape, cnn):
    network = NetworkSpec(read_spec(image(*shape, 1), Discrete(2)), (), cnn=cnn)
    pixels = torch.randn(8, 1, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    TorchNetwork(network, "cpu", 0).encoder(torch.zeros(8, 0), [pixels]).sum().backward()
    assert (pixels.grad.abs().sum(0) > 0).all()


def test_the_default_cnn_costs_a_tenth_of_the_nature_cnn():
    spec = replace(read_spec(image(84, 84, 1), Discrete(2)), frame_stack=4)
    nature = 20 * 20 * 32 * 8 * 8 * 4 + 9 * 9 * 64 * 4 * 4 * 32 + 7 * 7 * 64 * (3 * 3 * 64 + 512)
    assert NetworkSpec(spec, ()).cnns[0].multiply_adds < nature / 10


@pytest.mark.parametrize(
    ("space", "found"),
    [
        (image(7, 7, 3), (7, 7, 3)),
        (image(3, 7, 7), (7, 7, 3)),
        (MultiBinary((8, 8, 111)), (8, 8, 111)),
        (Box(0, 1, (20, 9, 9)), (9, 9, 20)),
        (Box(0, 1, (6, 7, 2), np.int8), (6, 7, 2)),
        (Box(0, 3, (10, 12), np.int64), (10, 12, 1)),
        (MultiBinary((6, 7, 8)), (6, 7, 8)),
        (MultiDiscrete(np.full((6, 7), 7)), (6, 7, 7)),
        (Box(0, 1, (10, 12)), None),
        (image(3, 3, 2), None),
        (image(128), None),
    ],
)
def test_a_grid_is_known_by_its_shape_and_not_by_the_nature_cnn_or_a_users_encoder(space, found):
    spec = read_spec(space, Discrete(2))
    assert [grid.shape[1:] for grid in NetworkSpec(spec, ()).grids] == ([found] if found else [])
    assert NetworkSpec(spec, (), cnn="nature").is_plain
    assert not NetworkSpec(spec, (), encoder=torch.nn.Flatten()).grids


def test_a_centred_step_is_a_plain_step_on_centred_inputs():
    rng = np.random.default_rng(0)
    x, d_y = rng.random((20, 5)), rng.normal(size=(20, 3))
    weight, bias, mean = rng.normal(size=(3, 5)), rng.normal(size=3), x.mean(0)
    d_weight, d_bias = d_y.T @ x, d_y.sum(0)
    expected = x @ weight.T + bias - (x - mean) @ np.sign(d_y.T @ (x - mean)).T - np.sign(d_bias)
    with centered(weight, bias, d_weight, d_bias, mean):
        weight -= np.sign(d_weight)  # Adam's first step.
        bias -= np.sign(d_bias)
    assert x @ weight.T + bias == pytest.approx(expected)


def dot(bit, rng):
    frame = np.full((150, 150, 3), 40, np.uint8)
    y, x = 70 * bit + rng.integers(60), rng.integers(148)
    frame[y : y + 2, x : x + 2] = 255
    return frame


@pytest.mark.integration
@pytest.mark.parametrize("draw", [dot, stripes])
def test_small_things_in_a_large_image_are_learnt_with_no_option(train, draw):
    def make():
        rng = np.random.default_rng(0)
        return Quiz(image(150, 150, 3), lambda bit: draw(bit, rng))

    run = train(make, plan="auto", steps=6000)
    assert outpace.evaluate(run, make, episodes=100).mean_return > 0.9
