"""A stalled run finds out why and acts, and a run that is learning is left alone."""

import json

import numpy as np
import pytest
from stall_envs import Cue, Pit, Savings, Slope, Sprint

import outpace
from helpers import latest, same_arrays


def kinds(run):
    return [decision["kind"] for decision in run.learning["decisions"]]


def journalled(run):
    entries = map(json.loads, (run.path / "journal.jsonl").read_text().splitlines())
    keys = "kind", "steps", "message"
    return [{key: each[key] for key in keys} for each in entries if each["event"] == "decision"]


def test_a_reward_that_random_play_never_finds_is_found_through_novelty(train, capfd):
    run = train(Slope, steps=40_000, quiet=False)
    assert outpace.evaluate(run).mean_return == 1
    on, off = run.learning["decisions"]
    assert (on["kind"], off["kind"]) == ("curiosity", "curiosity")
    assert journalled(run) == [on, off]
    assert f"Step {on['steps']:,}: No reward has been found" in capfd.readouterr().err
    # The critic knows nothing of the bonus.
    assert outpace.load(run).value(np.float32([23])) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("setting", [{"curiosity": 0}, {"stall_recovery": False}])
def test_a_setting_of_the_users_is_never_overridden(train, setting):
    run = outpace.resume(train(Slope, steps=4000, **setting), steps=24_000, quiet=True)
    assert (run.mean_return, kinds(run)) == (0, [])


@pytest.mark.parametrize(
    "algo",
    [
        "ppo",
        "impala",
        *(pytest.param(a, marks=pytest.mark.integration) for a in ("sac", "rainbow")),
    ],
)
def test_curiosity_takes_every_algorithm_farther_and_is_not_reported_as_reward(train, algo):
    args = {"prize": 0.0, "continuous": algo == "sac"}
    run = train(Slope, env_arg=args, algo=algo, curiosity=1, steps=12_000, deterministic=True)
    assert run.info["highest"] > 20  # Random play reaches about 5.
    assert run.mean_return == 0


@pytest.mark.integration
@pytest.mark.parametrize(
    ("env", "args", "remedy", "best"),
    [(Slope, {"top": 40}, "curiosity", 1), (Cue, {"base": 10_000}, "reward_offset", 80_008)],
)
def test_sac_gets_out_of_a_stall_too(train, env, args, remedy, best):
    run = train(env, env_arg=args, algo="sac", steps=30_000, deterministic=True)
    assert kinds(run)[0] == remedy
    assert outpace.evaluate(run).mean_return == best


@pytest.mark.parametrize(("algo", "decisions"), [("sac", ["curiosity"]), ("ppo", [])])
def test_an_off_policy_run_gets_the_bonus_early(train, algo, decisions):
    run = train(Slope, env_arg={"prize": 0}, algo=algo, steps=2000, deterministic=True)
    assert kinds(run)[:1] == decisions


def test_decisions_survive_resume_and_repeat(train):
    first, second = (train(Slope, steps=40_000, deterministic=True) for _ in range(2))
    assert first.learning["decisions"] == second.learning["decisions"] != []
    assert same_arrays(latest(first).snapshot.weights, latest(second).snapshot.weights)

    def stop_once_curious(update):
        if update.steps > first.learning["decisions"][0]["steps"]:
            update.stop()

    stopped = train(Slope, steps=40_000, deterministic=True, callback=stop_once_curious)
    assert stopped.mean_return == 0
    resumed = outpace.resume(stopped, callback=lambda update: None, quiet=True)
    assert kinds(resumed) == ["curiosity", "curiosity"]  # On once, and off once.
    assert resumed.mean_return > 0.9


def test_a_run_that_learns_is_not_changed_at_all(train):
    watched, unwatched = (
        train("CartPole-v1", steps=30_000, deterministic=True, stall_recovery=is_on)
        for is_on in (True, False)
    )
    assert same_arrays(latest(watched).snapshot.weights, latest(unwatched).snapshot.weights)


def test_a_solved_task_whose_rewards_are_all_costs_is_left_alone(train):
    run = train(Cue, env_arg={"base": -1.0, "has_time_limit": True}, steps=30_000)
    assert (run.learning["state"], kinds(run)) == ("converged", [])


def test_a_large_constant_reward_is_subtracted_only_if_episodes_are_equally_long(train):
    run = train(Cue, env_arg={"base": 10_000}, steps=30_000)
    assert kinds(run) == ["reward_offset"]
    assert outpace.evaluate(run).mean_return == 80_008
    assert not kinds(train(Cue, env_arg={"base": 10_000, "lengths": (7, 8)}, steps=16_000))


@pytest.mark.parametrize("plan", ["inline", "central"])
def test_instances_that_are_trapped_in_an_endless_episode_are_reset(train, plan):
    run = train(Pit, steps=60_000, plan=plan)
    assert kinds(run).count("reset") == 1
    assert outpace.evaluate(run, episodes=20, max_steps=10).mean_return == 1


def test_the_horizon_grows_when_the_discount_hides_the_reward_unless_gamma_was_given(train):
    run = outpace.resume(train(Savings, steps=500), steps=160_000, quiet=True)
    assert "horizon" in kinds(run)
    assert outpace.evaluate(run).mean_return == 2
    # A value is discounted by the gamma in use. With 0.995, it would be 1.2 halfway.
    gamma = latest(run).progress.learning.gamma
    assert outpace.load(run).value(np.float32([0.5, 1])) == pytest.approx(2 * gamma**99, rel=0.1)
    run = outpace.resume(
        train(Savings, steps=500, gamma=0.995, curiosity=0), steps=160_000, quiet=True
    )
    assert "horizon" not in kinds(run)
    assert outpace.evaluate(run).mean_return == 1


def test_a_policy_that_earns_only_early_in_long_episodes_starts_again_once(train):
    run = train(Sprint, steps=100_000, curiosity=0)
    assert kinds(run) == ["long_horizon_start"]
    assert latest(run).progress.learning.gamma == 1 - 1 / 500
    assert outpace.evaluate(run, episodes=1).mean_return > 55


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"env_arg": {"paid_steps": 400}}, id="it also earns late"),
        pytest.param({"env_arg": {"base": 0.0}}, id="it has learnt much"),
        pytest.param({"env_arg": {"noise": 20.0}}, id="its return is not clearly positive"),
        pytest.param({"gamma": 0.995}, id="gamma was given"),
    ],
)
def test_a_policy_does_not_start_again_with_a_longer_horizon_if(train, settings):
    assert not kinds(train(Sprint, steps=40_000, curiosity=0, **settings))


@pytest.mark.parametrize(("cost", "curiosity"), [(0.0, 0.5), (0.01, 4)])
def test_the_bonus_outweighs_the_reward_only_against_a_cost_for_acting(train, cost, curiosity):
    run = train(Slope, env_arg={"continuous": True, "cost": cost, "prize": 0.0}, steps=12_000)
    assert f"(curiosity={curiosity})" in run.learning["decisions"][0]["message"]


def test_a_policy_that_has_only_learnt_to_do_nothing_starts_again(train):
    settings = {"env_arg": {"continuous": True, "cost": 0.01, "prize": 10.0}, "steps": 30_000}
    assert train(Slope, stall_recovery=False, **settings).mean_return < 0
    run = train(Slope, **settings)
    assert "fresh_start" in kinds(run)
    assert outpace.evaluate(run).mean_return > 9
