"""Scenes that never end, whose agents decide at different times. No client is needed here."""

import contextlib

import pytest

import outpace
from helpers import collector_for, gatherer_for, open_crew, open_pool
from outpace.collect.worker_pool import WorkerPool
from tasks import Street

AGENT, AGE, LAST_ACTION = range(3)


@contextlib.contextmanager
def source_for(plan, **preprocessing):
    if plan == "inline":
        yield collector_for(open_pool(Street, 2, **preprocessing))
        return
    with open_crew(Street, 2, 2, **preprocessing) as crew:
        if plan == "actors":
            yield gatherer_for(crew)
        else:
            recycle = 2 if plan == "recycled" else None
            yield collector_for(
                WorkerPool(crew, lock_step=plan == "lock-step", recycle_episodes=recycle)
            )


def checked_episodes(source, repeat=1):
    """Each step must join an agent's observation to its next, with its own action and reward."""
    episodes = []
    while len(episodes) < 40:
        rollout = source.collect(9)
        seen = rollout.observations.vector
        for row in rollout.steps():
            step, now, then = rollout.table[row], seen[row], seen[rollout["successor"][row]]
            span, ticks = Street.span(now[AGENT]), then[AGE] - now[AGE]
            assert (then[AGENT], ticks) == (now[AGENT], min(repeat, span - now[AGE]))
            assert then[LAST_ACTION] == rollout.actions[row, 0]
            assert step["reward"] == ticks * (10 * now[AGENT] + then[LAST_ACTION])
            assert step["start"] == (now[AGE] == 0)
            assert step["terminated"] == (then[AGE] == span and now[AGENT] % 2 == 0)
        episodes += source.take_episodes()
    return {(episode.info["agent"], episode.length) for episode in episodes if episode.info}


@pytest.mark.parametrize("plan", ["inline", "central", "lock-step", "actors"])
def test_each_agent_has_its_own_steps_whenever_it_asks(plan):
    with source_for(plan) as source:
        assert checked_episodes(source) == {(agent, Street.span(agent)) for agent in range(4)}


def test_an_action_is_repeated_for_each_agent_apart():
    with source_for("inline", action_repeat=2) as source:
        assert checked_episodes(source, repeat=2) == {(0, 1), (1, 2), (2, 2), (3, 3)}


@pytest.mark.parametrize("plan", ["inline", "central", "recycled"])
def test_a_reset_of_the_scene_invents_no_step_for_actions_under_way(plan):
    with source_for(plan, max_episode_steps=None if plan == "recycled" else 3) as source:
        lives = checked_episodes(source)
    assert (0, 2) in lives
    assert plan == "recycled" or max(length for _, length in lives) <= 3


def test_agents_with_no_seat_wait_and_the_fix_is_named(caplog):
    with source_for("inline", max_agents=2) as source:
        assert source.collect(40).steps().size >= 40
    assert "Raise max_agents" in caplog.text


def test_evaluation_counts_the_lives_that_began_first_and_not_the_shortest(train):
    rows = outpace.evaluate(train(Street, steps=100), episodes=4).rows
    assert sorted(row["length"] for row in rows) == [2, 3, 4, 5]
    capped = outpace.evaluate(train(Street, steps=100), episodes=4, max_steps=4).rows
    assert sorted((row["length"], row["capped"]) for row in capped)[2:] == [(4, False), (4, True)]
