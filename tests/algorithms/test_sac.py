"""SAC's own parts: its two back ends, discrete and hybrid actions, and its memory."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import outpace
from backends import assert_close
from envs import Quiz
from helpers import same_arrays
from off_policy_cases import SMALL, make_case, run_update
from outpace.algorithms import off_policy_torch
from outpace.algorithms.sac.compiled import CompiledSAC
from outpace.algorithms.sac.head import ATOMS, split_outputs
from outpace.algorithms.sac.sac import SAC
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.compiled.policy import CompiledPolicy
from outpace.nn.sampler import Sampler
from outpace.utils.threads import Cores
from outpace_worker.envs.spaces import read_spec
from tasks import Errand, Lobby, Shelf

HYBRID = Dict(push=Box(-2, 2, (2,)), gear=MultiDiscrete([3, 2]))
PICTURE_AND_STATE = Dict(picture=Box(0, 255, (20, 20, 1), np.uint8), state=Box(-1, 1, (3,)))


def test_sacs_log_probability_is_that_of_a_squashed_gaussian_and_the_policy_draws_from_it():
    case, count = make_case("sac"), 4000
    features = torch.tensor(case.snapshot.normalizer.inputs(case.rollout, 0, 1)).expand(count, -1)
    with torch.no_grad():
        no_mask, noise = torch.zeros(count, 0, dtype=bool), torch.randn(count, 2).double()
        action, log_prob, *_ = case.model._sample(features, no_mask, noise)
        mean, log_std, _ = split_outputs(case.model.net.outputs(features), 2, torch.tanh)
    normal = torch.distributions.Normal(mean, log_std.exp())
    tanh = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    assert log_prob == pytest.approx(tanh.log_prob(action).sum(1), abs=1e-3)
    policy = CompiledPolicy(case.network, 1, 0)
    policy.load(case.snapshot)
    acted = np.array([policy.act(case.rollout, 0, 1)[0].copy() for _ in range(count)])
    quantiles = partial(np.quantile, q=[0.1, 0.5, 0.9], axis=0)
    assert quantiles((acted - [2, -20]) / [1, 30]) == pytest.approx(quantiles(action), abs=0.08)


@pytest.mark.parametrize(("odds", "is_held"), [(1, True), (0.5, True), (0.2, False)])
def test_only_a_near_tie_is_broken_the_same_way_for_several_steps(odds, is_held):
    spec = read_spec(Box(-1, 1, (1,)), Discrete(2))
    snapshot = Snapshot(0, {}, Normalizer.unknown(spec, True))

    def share_repeated(snapshot):
        sampler, rollout, picks = Sampler(spec, 1, seed=0), Rollout(spec, 1), []
        sampler.load(snapshot)
        for _ in range(4000):
            sampler.sample(np.log([[1, odds]], dtype=np.float32), rollout, 0, holds_ties=True)
            picks.append(rollout.actions[0, 0] == 1)
        return np.mean(np.array(picks[1:])[picks[:-1]])

    chance = pytest.approx(odds / (1 + odds), abs=0.08)
    assert share_repeated(snapshot) > 0.8 if is_held else share_repeated(snapshot) == chance
    assert share_repeated(snapshot.for_evaluation(sample=True)) == chance


def compiled_twin(case, cores=1, usable=None):
    twin = SimpleNamespace(**vars(case))
    twin.backend = CompiledSAC(case.network, case.config, Cores(cores, usable or cores, False))
    twin.backend.restore(case.backend.weights(), case.backend.optimizer_state())
    return twin


@pytest.mark.parametrize(
    ("actions", "hidden", "minibatch", "cores"),
    [
        (None, (16, 64), 300, 1),
        (None, (), 7, 1),
        (None, (64, 128, 5), 1100, 2),
        (Discrete(4), (16, 64), 64, 1),
        (MultiDiscrete([3, 1, 2]), (9,), 385, 3),
        (HYBRID, (16, 64), 200, 2),
    ],
)
def test_compiled_sac_learns_as_pytorchs_does_and_can_take_over(actions, hidden, minibatch, cores):
    settings = {"hidden": hidden, "minibatch": minibatch, "learning_rate": 1e-4, "input_decay": 5}
    case = make_case("sac", actions=actions, actor_update_ratio=0.01, **settings)
    case.model._log_temperature.data[:] = -1  # So that its effect shows.
    for critic in case.model.online:  # From zero, Adam's steps would be mostly rounding.
        critic[-1].bias.data[:] = torch.linspace(-0.1, 0.1, ATOMS)
    masks = case.rollout.invalid_actions
    masks[:, 1:3] = np.random.default_rng(0).random(masks[:, 1:3].shape) < 0.5
    run_update(case, 2)
    twin = compiled_twin(case, cores)
    assert run_update(twin, 3) == pytest.approx(run_update(case, 3), rel=1e-4)
    assert_close(twin.backend.optimizer_state(), case.backend.optimizer_state(), 1e-3)
    assert_close(twin.backend.weights(), case.backend.weights(), 1e-5)


@pytest.mark.parametrize("observations", [None, PICTURE_AND_STATE], ids=["vector", "image"])
def test_both_back_ends_imitate_alike_and_hide_the_same_inputs_from_the_actor(observations):
    hidden = {"critic_only": ("state",)} if observations else {}
    case = make_case(
        "sac", actions=HYBRID, observations=observations, learning_rate=1e-4, expert="random",
        minibatch=48, **hidden,
    )  # fmt: skip
    case.rollout.expert_actions[::3] = np.nan
    for critic in case.model.online:
        critic[-1].bias.data[:] = torch.linspace(-0.1, 0.1, ATOMS)
    twin, plain = compiled_twin(case, 2), compiled_twin(case, 2)
    assert run_update(twin, 2, 0.3) == pytest.approx(run_update(case, 2, 0.3), rel=1e-4)
    assert_close(twin.backend.optimizer_state(), case.backend.optimizer_state(), 2e-3)
    run_update(plain, 2)
    with pytest.raises(AssertionError):
        assert_close(plain.backend.optimizer_state(), case.backend.optimizer_state(), 0.1)


@pytest.mark.parametrize(("limit", "share"), [(None, 1), (9.0, 1), (0.001, 0.2)])
def test_only_the_actor_slows_down_beyond_its_update_ratio(limit, share):
    case = make_case("sac", actor_update_ratio=limit, learning_rate=1e-3)
    before = case.backend.weights()
    assert len(case.rollout.steps()) == 300  # So the ratio is 1.5 / 300.
    run_update(case, 1)
    moved = {name: np.abs(w - before[name]).max() for name, w in case.backend.weights().items()}
    rates = moved["actor.2.bias"], moved["critic.2.bias"]  # Adam's first step is as long as that.
    assert rates == pytest.approx((1e-3 * share, 1e-3), rel=0.05)


def test_both_of_sacs_back_ends_start_from_the_same_weights():
    case = make_case("sac", seed=3)
    compiled = CompiledSAC(case.network, case.config, Cores(1, 1))
    backend = off_policy_torch.OffPolicyTorchBackend(SAC(case.network, "cpu", 3), 0.1, Cores(1, 1))
    assert same_arrays(compiled.weights(), backend.weights())
    assert same_arrays(compiled.optimizer_state(), backend.optimizer_state())


def test_the_number_of_free_cores_does_not_change_what_compiled_sac_learns():
    case = make_case("sac")
    twins = [compiled_twin(case, 3, usable) for usable in (1, 2, 3)]
    for twin in twins:
        run_update(twin, 3)
    assert all(same_arrays(twin.backend.weights(), twins[0].backend.weights()) for twin in twins)


def test_sacs_critics_learn_nothing_from_its_actors_loss():
    found = []
    for factor in (1, 3):  # Of the second draw of noise, which only the actor's loss sees.
        case, scale = make_case("sac"), np.float32([1, factor, 1])[:, None, None]
        noise = case.model.noise
        case.model.noise = lambda *args, noise=noise, scale=scale: scale * noise(*args)
        run_update(case, 1)
        found.append(case.backend.optimizer_state())
    changed = {k.split(".")[1] for k, v in found[0].items() if not np.array_equal(v, found[1][k])}
    assert changed == {"actor", "learner"}
    assert all(np.array_equal(v, found[1][k]) for k, v in found[0].items() if "twin" in k)


def test_sac_finds_the_best_choice_that_a_mask_leaves_and_takes_no_other(train):
    run = train(Shelf, algo="sac", steps=2500, update_ratio=0.5, **SMALL)
    rows = outpace.evaluate(run, episodes=50).rows
    assert max(row["info"]["regret"] for row in rows) == 0


def test_sac_learns_a_choice_and_a_number_together(train):
    def mark(bit, action):
        is_right = action["gear"].tolist() == [2 * bit, 1 - bit]
        return is_right - abs(action["push"] - [bit, -bit]).sum() / 4

    env = partial(Quiz, Discrete(2), int, HYBRID, mark)
    run = train(env, algo="sac", steps=3000, update_ratio=0.5, **SMALL)
    assert outpace.evaluate(run, env).mean_return > 0.85


def test_sac_trains_many_agents_with_masks(train):
    env = partial(Lobby, masked=True)
    policy = outpace.load(train(env, algo="sac", steps=2500, update_ratio=0.5, **SMALL))
    assert [policy.act([0, 1, 1, bit], mask=[1, 1, 0]) for bit in (0, 1)] == [0, 1]


def test_sac_with_a_memory_recalls_what_an_episode_began_with(train):
    env = partial(Errand, length=3, masked=True)
    settings = SMALL | {"recurrent": True, "memory_size": 16, "memory_steps": 3, "minibatch": 96}
    run = train(env, algo="sac", steps=2500, update_ratio=0.25, deterministic=True, **settings)
    assert outpace.evaluate(run, env, episodes=40).mean_return > 0.9  # Guessing gets 0.5.
