"""SAC and Rainbow: their parts against closed forms, and whole runs on tasks with known answers."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import outpace
from backends import any_device, assert_close
from envs import Anything, Endless, Quiz, picture
from helpers import latest, metrics, same_arrays, wait_for
from off_policy_cases import ACTIONS, SMALL, make_case, run_update
from outpace.algorithms import factory, off_policy_torch
from outpace.algorithms.off_policy import OffPolicyLearner
from outpace.algorithms.rainbow.head import ATOMS, SUPPORT
from outpace.algorithms.rainbow.rainbow import Rainbow
from outpace.data.replay import Replay
from outpace.nn import cuda
from outpace.nn.atoms import project
from outpace.nn.compiled.policy import CompiledPolicy
from outpace.nn.pytorch import TorchPolicy
from outpace.utils.threads import Cores
from tasks import Reach

both_algorithms = pytest.mark.parametrize("algo", ACTIONS)
slow = partial(pytest.param, marks=pytest.mark.integration)


def reward_for(bit, action):
    if np.ndim(action) == 0:
        return float(action == 2 * bit - 1)
    return 1 - float(abs((action - [(1.5, -40), (2.5, 0)][bit]) / [2, 60]).sum())


@both_algorithms
@any_device
@pytest.mark.parametrize("greedy", [True, False])
def test_the_compiled_policy_acts_as_pytorchs_does(algo, device, greedy):
    case, results = make_case(algo), []
    snapshot = case.snapshot
    snapshot = replace(
        snapshot,
        exploration_weights=case.backend.exploration_weights(
            snapshot.weights, np.random.default_rng(0)
        ),
    )
    case.rollout.invalid_actions[::2, :2] = True
    for kind in (CompiledPolicy, partial(TorchPolicy, device=device)):
        policy = kind(case.network, 300, 5)
        policy.load(snapshot.greedy() if greedy else snapshot)
        actions = policy.act(case.rollout, 0, 300).copy()
        results.append({"action": actions, "value": policy.values(case.rollout, 0, 300)})
    assert_close(*results, 1e-4)
    assert len(np.unique(actions)) > 1
    assert algo == "sac" or actions[::2].min() >= 1


def test_a_projection_keeps_the_mass_and_the_mean_of_what_fits_the_support():
    torch.manual_seed(0)
    probs, support = torch.rand(5, ATOMS).softmax(1), torch.from_numpy(SUPPORT)
    values = torch.tensor([[0, 1], [0.13, 0.5], [-0.4, 0], [1, 0], [0.7, 0.9]])
    values = values[:, :1] + values[:, 1:] * support
    found = project(probs, values, 1.0)
    assert found.sum(1) == pytest.approx(np.ones(5))
    assert found @ support == pytest.approx((probs * values.clamp(-1, 1)).sum(1), abs=1e-6)
    assert found[0] == pytest.approx(probs[0], abs=1e-6)
    assert (found[2] > 1e-4).sum() == (found[3] > 1e-4).sum() == 1


def test_rainbows_online_network_picks_an_allowed_action_and_its_target_network_rates_it():
    model = Rainbow(replace(make_case("rainbow").network, hidden=()), "cpu", 0)
    # By action, the atom that each network is sure of.
    for net, atoms in ((model.net, [10, 40, 30, 20]), (model.target, [50, 45, 35, 0])):
        net.actor[0].bias.data.view(-1, ATOMS)[range(1, 5), atoms] = 200
    obs, invalid_actions = (
        [torch.zeros(2, model.net.actor[0].in_features)],
        torch.eye(2, 4) > 0,
    )
    noise = torch.zeros(model.noise(2, np.random.default_rng(0)).shape)
    columns = (
        torch.ones(2),
        torch.zeros(2),
        torch.ones(2),
        torch.zeros(2, 1),
        invalid_actions,
        invalid_actions,
    )
    imitation = torch.zeros(2, 0), torch.zeros(2), torch.ones(2)
    model.backward(
        off_policy_torch.Transitions(
            *columns, None, None, [None, None], *imitation, noise, obs, obs
        )
    )
    raised = model.net.actor[0].bias.grad[:ATOMS] < -0.5
    assert raised.nonzero().ravel().tolist() == [35, 45]


def test_rainbows_duelling_halves_stay_separate_and_its_noise_and_priorities_are_learnt():
    case = make_case("rainbow", update_ratio=0.1, learning_starts=0)
    replay, cores = Replay(case.pool.spec, 1000), Cores(1, 1)
    learner = factory.make_learner(case.config, case.network, case.backend, cores, replay)
    learner.observe(case.rollout)
    learner.step(1.0)
    snapshot, before = learner.snapshot(), case.snapshot.weights
    for name in ("actor.2.weight", "learner.sigma2.weight"):
        moved = snapshot.weights[name] != before[name]
        assert moved[:ATOMS, :32].mean() > 0.9 < moved[ATOMS:, 32:].mean()
        assert moved[:ATOMS, 32:].sum() == moved[ATOMS:, :32].sum() == 0
    assert (
        snapshot.exploration_weights["actor.1.weight"] != snapshot.weights["actor.1.weight"]
    ).all()
    assert len(set(replay._priorities[np.arange(1000)])) > 200


@both_algorithms
def test_a_restored_back_end_and_a_graph_both_learn_as_a_plain_one(algo, monkeypatch):
    def record(work, _stream):
        result = [work() for _ in range(2)][-1]
        return SimpleNamespace(replay=lambda: result.detach().copy_(work())), result

    monkeypatch.setattr(cuda, "_record", record)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    plain, graphed = make_case(algo), make_case(algo, graphs=True)
    run_update(plain, 3)
    graphed.backend.restore(plain.backend.weights(), plain.backend.optimizer_state())
    assert run_update(graphed, 3) == pytest.approx(run_update(plain, 3), rel=1e-3)
    assert_close(graphed.backend.optimizer_state(), plain.backend.optimizer_state(), 1e-3)


@both_algorithms
def test_an_endless_task_under_a_time_limit_is_worth_one_over_one_minus_gamma(train, algo):
    env = Endless(reward=-500.0)
    env.action_space = ACTIONS[algo]
    settings = {"gamma": 0.8, "max_episode_steps": 12, "target_rate": 0.1}
    settings["curiosity"] = 0  # The env has no reward to find, and values would include the bonus.
    run = train(env, algo=algo, steps=3000, update_ratio=0.25, **SMALL | settings)
    assert outpace.load(run).value(np.zeros(2)) == pytest.approx(-2500, rel=0.05)


@pytest.mark.parametrize(
    ("algo", "plan"),
    [
        ("sac", "inline"),
        ("rainbow", "auto"),
        slow("sac", "central"),
        slow("sac", "actors"),
        slow("rainbow", "actors"),
    ],
)
def test_an_off_policy_run_learns_resumes_and_evaluates_under_each_plan(train, algo, plan):
    env = partial(Quiz, Discrete(2), int, ACTIONS[algo], reward_for)
    settings = SMALL | {"lr_schedule": "constant", "update_ratio": 0.25}
    run = train(env, algo=algo, plan=plan, steps=90, envs=2, **settings)
    assert outpace.evaluate(run, env, episodes=40).mean_return < 0.7  # Learning has not begun.
    run = outpace.resume(run, steps=1500, env=env, quiet=True)
    assert run.plan["backend"] == ("compiled" if algo == "sac" else "torch")
    assert run.plan["act_backend"] == "compiled"
    assert outpace.evaluate(run, env).mean_return > 0.85
    assert outpace.load(run).value(1) == pytest.approx(1, abs=0.2)


def test_rainbow_finds_the_best_combination_of_choices_that_a_mask_leaves(train):
    pay = np.array([[0.0, 0.6, 0.0], [0.3, 0.0, 1.0]])
    space = MultiDiscrete([2, 3], start=[0, 5])
    env = partial(Quiz, Discrete(2), int, space, lambda bit, a: pay[a[0] ^ bit, a[1] - 5])
    policy = outpace.load(train(env, algo="rainbow", steps=2500, update_ratio=0.25, **SMALL))
    assert [policy.act(bit).tolist() for bit in (0, 1)] == [[1, 7], [0, 7]]
    assert policy.act(0, mask=[[1, 0], [0, 1, 0]]).tolist() == [0, 6]
    assert policy.value(0, mask=[[1, 1], [1, 1, 0]]) < 0.9 < policy.value(0)


@pytest.mark.parametrize("dtype", [slow(bool), np.uint8])
def test_the_planner_can_time_a_replay_of_integer_grids(train, dtype):
    env = partial(Quiz, Box(0, 1, (3, 3), dtype), lambda bit: np.full((3, 3), bit, dtype))
    assert train(env, algo="rainbow", plan="auto", steps=64, envs=2).steps == 64


@both_algorithms
def test_an_off_policy_run_learns_from_images_and_vectors_together(train, algo):
    space = Dict(view=Box(0, 255, (20, 24, 3), np.uint8), speed=Box(0, 1, (1,)))
    show = lambda bit: {"view": picture(bit), "speed": [0.5]}  # noqa: E731
    env = partial(Quiz, space, show, ACTIONS[algo], reward_for)
    settings = {
        "minibatch": 16,
        "learning_starts": 100,
        "update_ratio": 0.25,
        "deterministic": True,
    }
    run = train(env, algo=algo, steps=700, frame_stack=2, **settings)
    assert outpace.evaluate(run, env).mean_return > 0.8


@both_algorithms
def test_a_deterministic_run_repeats(train, algo):
    env = partial(Anything, action_space=ACTIONS[algo])
    runs = [train(env, algo=algo, steps=256, deterministic=True, **SMALL) for _ in range(2)]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))
    assert np.abs(latest(runs[0]).snapshot.weights["actor.2.weight"]).max() > 0


@pytest.mark.parametrize(
    ("ratio", "free_for", "taken"),
    [(None, 0, 37), (None, 100, 100), (None, math.inf, 600), (0.01, math.inf, 3)],
)
def test_updates_fill_the_time_that_collection_leaves(ratio, free_for, taken):
    case, cores, fits = make_case("rainbow", update_ratio=ratio, learning_starts=0), Cores(1, 1), []

    def fit(batch, rng):
        fits.append(1)
        cores.are_all_free = len(fits) >= free_for  # Collection has its next rollout.
        return np.zeros(2), np.ones(len(batch.weight))

    case.backend.fit, cores.are_all_free = fit, free_for == 0
    replay = Replay(case.pool.spec, 1000)
    learner = factory.make_learner(case.config, case.network, case.backend, cores, replay)
    learner.observe(case.rollout)
    assert learner.step(1.0)["update_ratio"] == taken / 300


def test_extra_gradient_steps_are_taken_while_the_env_is_busy(train, monkeypatch):
    gradient_step, taken = OffPolicyLearner._gradient_step, []
    monkeypatch.setattr(
        OffPolicyLearner, "_gradient_step", lambda *args: taken.append(1) or gradient_step(*args)
    )

    class Busy(Endless):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 100:  # In the second rollout. The first one's floor is 8 steps.
                wait_for(lambda: len(taken) > 20)
            return super().step(action)

    rows = metrics(train(Busy, algo="rainbow", envs=1, steps=200, **SMALL | {"learning_starts": 0}))
    assert float(rows[0]["update_ratio"]) > 1 / 8 == float(rows[-1]["update_ratio"])


@pytest.mark.integration
def test_hindsight_solves_a_sparse_task_that_is_not_solved_without_it(train):
    settings = {
        "algo": "sac",
        "steps": 8000,
        "hidden": [64, 64],
        "gamma": 0.9,
        "deterministic": True,
    }
    runs = train(Reach, plan="central", **settings), train(Reach, hindsight=False, **settings)
    rows = (outpace.evaluate(run, episodes=40).rows for run in runs)
    found, control = (np.mean([row["info"]["success"] for row in each]) for each in rows)
    assert found > 0.7 > 0.2 > control


@pytest.mark.parametrize(
    ("algo", "space", "message"),
    [
        ("sac", Box(0, np.inf, (1,)), "both bounds.* Use --algo ppo or impala"),
        ("rainbow", Box(0, 1, (1,)), "all discrete.* Use --algo sac, ppo or impala"),
        ("rainbow", MultiDiscrete([20, 13]), "more than 256. Use --algo sac, ppo or impala"),
    ],
)
def test_an_algorithm_that_cannot_handle_the_actions_names_one_that_can(
    train, algo, space, message
):
    with pytest.raises(outpace.UsageError, match=message):
        train(partial(Anything, action_space=space), algo=algo, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("algo", "key", "message"),
    [
        ("rainbow", "recurrent", "--algo ppo, impala or sac"),
        ("ppo", "n_step", "--algo sac or rainbow"),
    ],
)
def test_a_setting_of_another_algorithm_is_refused(train, algo, key, message):
    with pytest.raises(outpace.UsageError, match=f"no use for {key}.*{message}"):
        train(Endless, algo=algo, **{key: 1})
    assert key not in [setting.key for setting in outpace.settings(algo)]


def test_a_run_starts_from_another_of_its_algorithm_or_from_its_config(train):
    first = train(Endless, algo="rainbow", steps=200, **SMALL)
    for again in (
        train(None, config=first.path / "config.yaml"),
        train(Endless, init_from=first, steps=9),
    ):
        assert latest(again).model_config == latest(first).model_config
    with pytest.raises(outpace.UsageError, match="algo=rainbow, not ppo"):
        train(Endless, init_from=first, algo="ppo")
    assert train(Endless, init_from=train(Endless, steps=9), algo="impala", steps=8).steps == 8


def test_a_run_that_starts_from_another_finds_the_scale_of_its_own_returns(train, capsys):
    first = train(partial(Endless, 100.0), algo="rainbow", steps=64)
    assert "Nothing will be learnt" in capsys.readouterr().err
    second = train(partial(Endless, 0.1), init_from=first, steps=64)
    units = [latest(run).snapshot.normalizer.return_scale[1] for run in (first, second)]
    assert units[0] == pytest.approx(1000 * units[1])
