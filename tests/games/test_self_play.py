"""Games of turns, self-play and opponents."""

from functools import partial

import numpy as np
import pytest

import outpace
from games import Dungeon, Nim, Zoo, best_nim_move
from helpers import latest, metrics
from outpace import UsageError
from outpace.algorithms.on_policy import OnPolicyLearner
from outpace.run.folder import RunFolder
from outpace.training.rating import rating_from, with_match


def take_one(obs):
    return 0


def results(evaluation):
    return evaluation.won, evaluation.drawn, evaluation.lost


def test_a_reward_on_anothers_turn_goes_to_the_agents_last_action():
    outpace.evaluate(take_one, Nim, env_arg={"sticks": 5, "tax": 0.25}, episodes=1, record="game")
    rewards = sorted(np.load(f"game/episode-00{i}.npz")["reward"].tolist() for i in (0, 1))
    # The second player's first reward includes the tax from before its first turn.
    assert rewards == [[-0.5, -1.25], [-0.25, -0.25, 1.0]]


def test_a_game_that_is_lost_without_a_move_still_counts():
    rows = outpace.evaluate(take_one, partial(Nim, sticks=1), episodes=2).rows
    assert [(row["agent"], row["return"]) for row in rows] == [("first", 1), ("second", -1)] * 2


def test_a_time_limit_counts_each_agents_turns(train):
    run = train(Nim, env_arg={"sticks": 10, "tax": 0.25}, max_episode_steps=1, steps=200)
    rows = outpace.evaluate(run, episodes=1).rows
    assert [(row["length"], row["return"]) for row in rows] == [(1, -0.25), (1, -0.25)]


@pytest.mark.parametrize("plan", ["inline", "central", "actors"])
def test_self_play_begins_by_itself_and_finds_perfect_play(train, plan):
    run = train(Nim, plan=plan, steps=60_000)
    assert run.learning["decisions"][0]["kind"] == "self_play"
    assert run.rating > 1250
    policy, game = outpace.load(run), Nim()
    for game.sticks in (1, 2, 3, 5, 6, 7, 9, 10):
        assert policy.act(game.observe("first")) == best_nim_move(game.observe("first"))
    best = RunFolder(run).checkpoints.best()
    assert best.rating == pytest.approx(max(float(row["rating"] or 0) for row in metrics(run)))


def test_only_the_current_policys_steps_are_learnt_from(train, monkeypatch):
    versions, observe = [], OnPolicyLearner.observe

    def spy(learner, rollout):
        versions.extend(rollout["version"][rollout.steps()])
        observe(learner, rollout)

    monkeypatch.setattr(OnPolicyLearner, "observe", spy)
    run = train(Nim, steps=10_000, opponent_share=1)
    assert min(versions[1:]) >= 0
    assert len(versions) == pytest.approx(run.steps / 2, rel=0.15)


@pytest.mark.parametrize("settings", [{"algo": "sac"}, {"policies": {"late": ["second"]}}])
def test_the_pool_and_the_rating_go_on_after_resume(train, settings):
    run = train(Nim, steps=3000, opponents=3, opponent_every=500, **settings)
    pool = [each.steps for each in RunFolder(run).opponents.all()]
    assert (len(pool), latest(run).progress.rating) == (3, run.rating)
    again = outpace.resume(run, steps=3600, quiet=True)
    assert [each["kind"] for each in again.learning["decisions"]].count("self_play") == 1
    assert pool[-1] in [each.steps for each in RunFolder(run).opponents.all()][:-1]


@pytest.mark.parametrize(("env", "settings"), [(Dungeon, {}), (Nim, {"self_play": False})])
def test_there_is_no_self_play_in_a_game_that_is_not_zero_sum_or_if_it_is_off(train, env, settings):
    assert train(env, steps=3000, **settings).rating is None


def test_an_opponent_is_random_play_a_function_or_a_run(train):
    run, weak = train(Nim, steps=40_000), train(Nim, steps=10, recurrent=True)
    play = partial(outpace.evaluate, env_arg={"sticks": 10}, episodes=40)
    against_best = play(run, opponent=best_nim_move)
    assert results(against_best) == (0.5, 0, 0.5)
    assert {(row["agent"], row["return"]) for row in against_best.rows} == {
        ("first", 1),
        ("second", -1),
    }
    assert play(run, opponent="random").won > 0.85
    assert play(run, opponent=weak).won == play(weak, opponent=run).lost == 1
    assert play(run, expert=take_one, opponent=run).lost == 1


def test_one_of_several_policies_meets_an_opponent(train):
    run = train(Zoo, steps=9000)
    result = outpace.evaluate(run, policy="bird", opponent="random", sample=False)
    assert (result.mean_return, len(result.rows)) == (4, 10)
    assert outpace.evaluate(run, policy="bird", expert="random", opponent=run).mean_return < 3


def test_the_rating_is_elos_and_counts_both_sides_the_same():
    def rating(*matches):
        kept = []
        for side, won, lost in matches:
            kept = with_match(kept, 1000, side, [1] * won + [0] * lost)
        return rating_from(kept, 1000)

    assert rating((0, 7597, 2403), (1, 7597, 2403)) == pytest.approx(1200, abs=1)
    assert rating((0, 400, 0), (1, 0, 40)) == pytest.approx(1000, abs=1)
    assert rating((0, 400, 0)) == pytest.approx(1000, abs=1)
    assert 1500 < rating((0, 400, 0), (1, 400, 0)) < 2100


def test_what_needs_two_sides_says_so(train):
    with pytest.raises(UsageError, match="self_play needs an env with two sides"):
        train("CartPole-v1", steps=10, self_play=True)
    with pytest.raises(UsageError, match="An opponent needs an env with two sides"):
        outpace.evaluate(train("CartPole-v1", steps=10), opponent="random")
    with pytest.raises(UsageError, match="none can act twice"):
        train(Nim, steps=10, action_repeat=2)


def test_pettingzoos_own_game_trains_by_its_id(train):
    run = train("classic/tictactoe-v3", steps=30_000)
    assert outpace.evaluate(run, opponent="random", episodes=100).won > 0.7
