"""The compiled back end and PyTorch's autograd agree."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from backends import any_device, assert_close, needs_gpu
from envs import MIXED_ACTIONS, Anything, picture_quiz
from helpers import PPO_SETTINGS, collector_for, open_pool, random_snapshot, same_arrays
from outpace.algorithms import factory
from outpace.algorithms.impala import impala
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.algorithms.on_policy_compiled import CompiledBackend
from outpace.algorithms.on_policy_parallel import ParallelBackend, compiled_backend
from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend
from outpace.algorithms.ppo import ppo
from outpace.config import defaults
from outpace.config.plan import Plan
from outpace.data.normalize import Normalizer
from outpace.nn import cuda
from outpace.nn.compiled.policy import CompiledPolicy
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchPolicy
from outpace.planner import fast_paths
from outpace.utils.threads import Cores

CASES = {
    "hybrid": (MIXED_ACTIONS, (16, 9), 2),
    "continuous": (Box(-1, 1, (5,)), (7, 12, 5), 1),
    "tiled": (Box(-1, 1, (64,)), (64, 128, 5, 64), 1),
    "discrete-linear": (Discrete(4), (), 1),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    """A network, its snapshot, and a rollout that it acted in, with masks and uneven weights."""
    action_space, hidden, stack = request.param
    pool = open_pool(lambda: Anything(action_space=action_space), 3, frame_stack=stack)
    network, collector = NetworkSpec(pool.spec, hidden), collector_for(pool, hidden=hidden)
    rollout, rng = collector.collect(700), np.random.default_rng(0)
    snapshot = random_snapshot(network)
    snapshot = replace(
        snapshot, normalizer=snapshot.normalizer.with_observations(rollout, rollout.steps())
    )
    rollout.invalid_actions[:] = rng.random(rollout.invalid_actions.shape) > 0.7
    rollout.invalid_actions[:, np.cumsum(pool.spec.branches, dtype=int) - 1] = False
    rollout["weight"][:] = rng.uniform(0.5, 1.5, rollout.size)
    policy = CompiledPolicy(network, rollout.size, seed=1)
    policy.load(snapshot)
    policy.act(rollout, 0, rollout.size)
    return network, snapshot, rollout


@pytest.fixture
def batches(monkeypatch):
    """What each update would have learnt from."""
    found = []
    for backend in (CompiledBackend, OnPolicyTorchBackend):
        monkeypatch.setattr(backend, "fit", lambda _, batch, *rest: found.append(batch) or {})
    return found


def learner_for(kind, network, snapshot, state=None, algorithm=ppo, **changes):
    """`kind` is a number of cores for the compiled back end, or a device for PyTorch's."""
    config = replace(PPO_SETTINGS, **changes)
    if isinstance(kind, int) and kind > 2:
        backend = ParallelBackend(network, config, Cores(kind, kind), kind)
    elif isinstance(kind, int):
        backend = CompiledBackend(network, config, cores=Cores(kind, kind))
    else:
        backend = OnPolicyTorchBackend(network, config, device=kind, cores=Cores(1, 1))
    learner = OnPolicyLearner(algorithm.update, config, backend, snapshot.normalizer)
    learner.restore(snapshot, state)
    return learner


def learn(learner, rollout):
    learner.observe(rollout)
    return learner.step(1.0)


@any_device
@pytest.mark.parametrize("greedy", [True, False])
def test_both_policies_give_the_same_actions_log_probabilities_and_values(case, greedy, device):
    network, snapshot, rollout = case
    results = []
    for policy in (CompiledPolicy(network, 300, 5), TorchPolicy(network, 300, 5, device)):
        policy.load(snapshot.greedy() if greedy else snapshot)
        actions = policy.act(rollout, 10, 310).copy()
        values = policy.values(rollout, 10, 310)
        results.append({"action": actions, "log_prob": rollout["log_prob"].copy(), "value": values})
    assert_close(*results, 1e-5)


@any_device
@pytest.mark.parametrize("max_grad_norm", [1e9, 0.01])
def test_both_learners_find_the_same_gradient(case, max_grad_norm, device):
    network, snapshot, rollout = case
    # None of these ratios is near the edge of the clip range.
    rollout["log_prob"][:] += np.resize([-0.5, -0.1, 0, 0.1, 0.5], rollout.size)
    rollout["log_prob"][rollout.steps()[:3]] -= 100  # Ratios that would overflow.
    one_step = {"epochs": 1, "minibatch": len(rollout.steps()), "max_grad_norm": max_grad_norm}
    compiled, pytorch = (learner_for(kind, network, snapshot, **one_step) for kind in (1, device))
    found, expected = learn(compiled, rollout), learn(pytorch, rollout)
    assert 0.2 < found["clip_fraction"] < 0.8
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    assert all(np.abs(moment).max() > 0 for moment in compiled.state().values())
    assert_close(compiled.state(), pytorch.state(), 1e-4)


@any_device
@pytest.mark.parametrize("algorithm", [ppo, impala], ids=["ppo", "impala"])
def test_both_learners_reach_the_same_weights_and_can_take_over_from_each_other(
    case, device, algorithm
):
    network, snapshot, rollout = case
    settings = {"algorithm": algorithm, "clip": 10.0, "epochs": 2 if algorithm is ppo else 8}
    compiled, pytorch = (learner_for(kind, network, snapshot, **settings) for kind in (1, device))
    for _ in range(2):
        assert learn(compiled, rollout) == pytest.approx(
            learn(pytorch, rollout), rel=1e-3, abs=1e-5
        )
        assert_close(compiled.snapshot().weights, pytorch.snapshot().weights, 1e-4)
        compiled, pytorch = (
            learner_for(kind, network, other.snapshot(), other.state(), **settings)
            for kind, other in ((1, pytorch), (device, compiled))
        )
    moved = compiled.snapshot().weights["actor.0.weight"] - snapshot.weights["actor.0.weight"]
    assert np.abs(moved).max() > 0.01


@pytest.mark.parametrize("algorithm", [ppo, impala], ids=["ppo", "impala"])
def test_a_minibatch_that_is_divided_among_threads_gives_the_same_weights(case, algorithm):
    network, snapshot, rollout = case
    settings = {"algorithm": algorithm, "clip": 10.0, "epochs": 2}
    alone, divided = (learner_for(cores, network, snapshot, **settings) for cores in (1, 5))
    for _ in range(2):
        assert learn(divided, rollout) == pytest.approx(learn(alone, rollout), rel=1e-3, abs=1e-5)
    assert_close(divided.snapshot().weights, alone.snapshot().weights, 1e-4)


@pytest.mark.parametrize(
    ("width", "minibatch", "cores", "threads"),
    [(64, 256, 64, 2), (256, 256, 64, 4), (256, 4096, 16, 16), (256, 4096, 2, 2)],
)
def test_an_mlp_learns_on_over_two_threads_if_each_gets_enough_work(
    width, minibatch, cores, threads
):
    config = replace(PPO_SETTINGS, hidden=(width, width), minibatch=minibatch)
    network = NetworkSpec.of(open_pool(Anything).spec, config, None)
    assert compiled_backend(network, config, Cores(cores, cores)).max_threads == threads


@pytest.mark.parametrize("kind", [1, "cpu"])
def test_the_ratio_is_one_at_zero_lag(case, kind):
    network, snapshot, rollout = case
    found = learn(learner_for(kind, network, snapshot, learning_rate=0.0, clip=1e-4), rollout)
    assert found["clip_fraction"] == found["policy_lag"] == 0


def test_a_second_core_and_garbage_in_unused_rows_do_not_change_the_result(case):
    network, snapshot, rollout = case
    one, two = (learner_for(cores, network, snapshot) for cores in (1, 2))
    learn(one, rollout)
    unused = np.setdiff1d(np.arange(len(rollout.table)), rollout.steps())
    rollout.observations.vector[rollout.size :] = rollout.actions[unused] = np.nan
    for column in ("reward", "log_prob", "weight"):
        rollout.table[column][unused] = np.nan
    learn(two, rollout)
    assert same_arrays(one.snapshot().weights, two.snapshot().weights)


def test_minibatches_that_do_not_divide_the_rollout_use_every_step_once_an_epoch(case, batches):
    network, snapshot, rollout = case
    learn(learner_for(1, network, snapshot, minibatch=100), rollout)
    (batch,), steps = batches, rollout.steps()
    assert len(steps) == 702
    assert set(np.diff(batch.edges)) == {87, 88}
    assert [sorted(epoch[: batch.edges[-1]]) for epoch in batch.order] == [steps.tolist()] * 2
    assert batch.order[0].tolist() != batch.order[1].tolist()


def test_samples_follow_the_distribution_that_their_log_probabilities_claim():
    pool = open_pool(lambda: Anything(Box(0, 1, (1,)), MIXED_ACTIONS))
    network, rollout = NetworkSpec(pool.spec, ()), collector_for(pool, 20_000).collect(1)
    snapshot, count = random_snapshot(network, spread=0.7), 20_000
    snapshot.weights["actor.0.weight"][:] = 0
    policy = CompiledPolicy(network, count, seed=0)
    policy.load(snapshot)
    policy.act(rollout, 0, count)
    actions, outputs = rollout.actions[:count], torch.tensor(snapshot.weights["actor.0.bias"])
    normal = torch.distributions.Normal(
        outputs[:3], torch.tensor(snapshot.weights["log_std"]).exp()
    )
    noise = (actions[:, :3] - normal.mean.numpy()) / normal.stddev.numpy()
    assert np.cov(noise.T) == pytest.approx(np.eye(3), abs=0.03)
    assert np.quantile(noise, [0.025, 0.5, 0.975]) == pytest.approx([-1.96, 0, 1.96], abs=0.04)
    log_prob = normal.log_prob(torch.tensor(actions[:, :3])).sum(1).numpy()
    for picks, logits in zip(actions[:, 3:].T, outputs[3:].split(pool.spec.branches), strict=True):
        probs = logits.softmax(0).numpy()
        assert np.bincount(picks.astype(int)) / count == pytest.approx(probs, abs=0.015)
        log_prob += np.log(probs[picks.astype(int)])
    assert rollout.table["log_prob"][:count] == pytest.approx(log_prob, abs=1e-4)


@pytest.mark.parametrize("kind", [1, "cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_a_step_from_an_older_policy_counts_by_its_capped_importance_ratio(case, kind, batches):
    network, snapshot, rollout = case
    current, steps = rollout["log_prob"].copy(), rollout.steps()
    ratios = np.random.default_rng(1).uniform(0.3, 4, rollout.size)
    lags = np.arange(rollout.size) % 7
    ratios[lags == 0] = 1
    learn(learner_for(kind, network, snapshot, gae_lambda=0.0), rollout)
    rollout["version"][:], rollout["log_prob"][:] = (
        snapshot.version - lags,
        current - np.log(ratios),
    )
    metrics = learn(learner_for(kind, network, snapshot, gae_lambda=0.0), rollout)

    fresh, lagging = batches
    expected = fresh.advantage * np.minimum(ratios, 2) * (lags <= 4)
    assert lagging.advantage[steps] == pytest.approx(expected[steps], rel=1e-3)
    assert lagging.log_prob[steps] == pytest.approx(current[steps], abs=1e-3)
    assert lagging.weight[steps] == pytest.approx((fresh.weight * (lags <= 4))[steps])
    assert metrics["policy_lag"] == pytest.approx(lags[steps].mean())
    assert metrics["stale_steps"] == (lags[steps] > 4).sum()


def test_kept_rollouts_are_used_evenly_at_no_more_gradient_steps_and_are_not_lag(case, batches):
    network, snapshot, rollout = case
    learner, steps = learner_for(1, network, snapshot, kept_rollouts=3, epochs=6), rollout.steps()
    for _ in range(7):
        rollout["version"][:] = learner.snapshot().version
        metrics = learn(learner, rollout)
        assert metrics["policy_lag"] == metrics["stale_steps"] == 0
    assert {batch.order.shape for batch in batches} == {(6, len(steps))}
    rows, uses = np.unique(batches[-1].order, return_counts=True)
    assert rows.tolist() == [row + age * rollout.size for age in range(3) for row in steps]
    assert set(uses) == {2}
    assert batches[-1].weight[rows].all()


@pytest.mark.parametrize("kind", [1, "cpu"])
def test_input_decay_shrinks_only_the_weights_of_the_first_layers(case, kind):
    network, snapshot, rollout = case
    settings = {"epochs": 3, "minibatch": len(rollout.steps()), "learning_rate": 0.01}
    plain, decayed = (
        learner_for(kind, network, snapshot, input_decay=d, **settings) for d in (0, 5)
    )
    learn(plain, rollout), learn(decayed, rollout)
    expected = plain.snapshot().weights
    for name in ("actor.0.weight", "critic.0.weight"):
        expected[name] = expected[name] * np.exp(-5 * 0.01 * 3)
    assert_close(decayed.snapshot().weights, expected, 1e-5)


@pytest.mark.parametrize("kind", [1, "cpu"])
@pytest.mark.parametrize(
    ("reward", "is_critic_right", "event", "stands_still"),
    [
        (1, False, None, True),
        (1, True, "reward", False),
        (1, True, "terminated", False),
        (-1, True, None, True),
        (-1, False, None, False),
    ],
)
def test_the_actor_stands_still_only_while_every_step_goes_equally_well(
    case, kind, reward, is_critic_right, event, stands_still
):
    network, snapshot, rollout = case
    normalizer = snapshot.normalizer.with_returns(np.array([0.0, 200 * reward]), np.arange(2))
    for name, weights in snapshot.weights.items():
        if is_critic_right and name.startswith("critic"):
            weights *= 1e-3  # So its values are all about 100 rewards.
    rollout["reward"][:], rollout["terminated"][:] = reward, False
    if event:
        rollout[event][rollout.steps()[0]] += True
    learner = learner_for(kind, network, replace(snapshot, normalizer=normalizer), gamma=0.99)
    learn(learner, rollout)
    before, after = snapshot.weights, learner.snapshot().weights
    assert not same_arrays(before, after)
    assert np.array_equal(before["actor.0.bias"], after["actor.0.bias"]) == stands_still


def test_correlated_noise_is_standard_normal_and_is_not_used_in_evaluation():
    pool = open_pool(lambda: Anything(Box(0, 1, (1,)), Box(-1, 1, (2,))))
    network, rollout = NetworkSpec(pool.spec, ()), collector_for(pool, 40_000).collect(1)
    snapshot = replace(random_snapshot(network), has_correlated_noise=True)
    for weights in snapshot.weights.values():
        weights[:] = 0
    for each, correlation in ((snapshot, 0.45), (snapshot.for_evaluation(sample=True), 0)):
        policy = CompiledPolicy(network, 40_000, seed=0)
        policy.load(each)
        policy.act(rollout, 0, 40_000)
        noise = rollout.actions[:40_000]
        assert np.cov(noise.T) == pytest.approx(np.eye(2), abs=0.05)
        assert np.mean(noise[1:] * noise[:-1]) == pytest.approx(correlation, abs=0.04)


def test_a_padded_step_on_fixed_inputs_learns_as_a_plain_one(case, monkeypatch):
    """The stand-in for a CUDA graph warms up, and then repeats the same call on every replay."""

    def record(work, _stream):
        result = [work() for _ in range(2)][-1]
        return SimpleNamespace(replay=lambda: result.copy_(work())), result

    monkeypatch.setattr(cuda, "_record", record)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    network, snapshot, rollout = case
    config, learners = replace(PPO_SETTINGS, minibatch=100), []
    for graphs in (True, False):
        backend = OnPolicyTorchBackend(network, config, "cpu", Cores(1, 1), graphs)
        learners.append(OnPolicyLearner(ppo.update, config, backend, snapshot.normalizer))
        learners[-1].restore(snapshot, None)
    padded, plain = learners
    assert learn(padded, rollout) == pytest.approx(learn(plain, rollout), rel=1e-3, abs=1e-5)
    assert_close(padded.snapshot().weights, plain.snapshot().weights, 1e-4)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_fast_path_is_kept_only_if_it_matches_the_plain_one(fault, algo, monkeypatch, caplog):
    """The CPU stands in for the device, and a changed loss for a graph that is wrong."""
    make = factory.make_backend

    def make_backend(config, network, plan, cores):
        if plan.cuda_graphs and fault == "raises":
            raise RuntimeError("no such driver")
        is_wrong = plan.cuda_graphs and fault == "wrong"
        backend = make(replace(config, entropy=0.5) if is_wrong else config, network, plan, cores)
        if is_wrong and algo == "sac":
            backend._model.noise = lambda rows, _: np.zeros((rows, 2, 2), np.float32)
        return backend

    monkeypatch.setattr(factory, "make_backend", make_backend)
    spec = open_pool(lambda: Anything(None, Box(-1, 1, (2,)) if algo == "sac" else None)).spec
    config = defaults.resolve(defaults.before_launch({"seed": 0, "algo": algo}), spec, None, False)
    plan = Plan("inline", 8, 0, "cpu", "torch", False, "cpu", "torch", 1, 1)
    checked = fast_paths._with_verified_paths(
        plan, plan, config, NetworkSpec.of(spec, config, None)
    )
    assert checked.cuda_graphs == (fault is None) == ("so it is off" not in caplog.text)


def test_the_built_in_cnn_gets_images_minus_their_mean_and_a_users_encoder_gets_plain_ones():
    pool = open_pool(picture_quiz, 4)
    rollout = collector_for(pool).collect(60)
    rows = rollout.steps()
    normalizer = Normalizer.unknown(pool.spec, True).with_observations(rollout, rows)
    images = rollout.observations.images[0][rows]
    shift, scale = normalizer.image_scale(0, by_pixel=True)
    assert ((images - shift) * scale).mean(axis=0) == pytest.approx(0, abs=1e-9)
    assert ((images - shift) * scale).std() == pytest.approx(1)
    shift, scale = normalizer.image_scale(0, by_pixel=False)
    assert set(((images - shift) * scale).ravel()) == {0, 1}
