"""Endless envs whose agents request decisions at different times, as Unity's do."""

import contextlib

import pytest

import outpace
from helpers import actor_pool_for, collector_for, open_pool, open_workers
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.agent_step import AgentStep
from outpace_worker.envs.async_agents import AsyncAgentsAdapter
from outpace_worker.envs.slots import TERMINATED
from outpace_worker.spec import NO_SIDE, Role, Spec
from tasks import Street

AGENT, AGE, LAST_ACTION = range(3)


@contextlib.contextmanager
def source_for(plan, **preprocessing):
    if plan == "inline":
        yield collector_for(open_pool(Street, 2, **preprocessing))
        return
    with open_workers(Street, 2, 2, **preprocessing) as workers:
        if plan == "actors":
            yield actor_pool_for(workers)
        else:
            recycle = 2 if plan == "recycled" else None
            yield collector_for(
                WorkerPool(workers, lock_step=plan == "lock-step", recycle_episodes=recycle)
            )


def checked_episodes(source, repeat=1):
    """Each step must join an agent's observation to its next, with its own action and reward."""
    episodes = []
    while len(episodes) < 40:
        rollout = source.collect(9)
        vectors = rollout.observations.vector
        for row in rollout.steps():
            step, obs, next_obs = (
                rollout.table[row],
                vectors[row],
                vectors[rollout["successor"][row]],
            )
            span, ticks = Street.span(obs[AGENT]), next_obs[AGE] - obs[AGE]
            assert (next_obs[AGENT], ticks) == (obs[AGENT], min(repeat, span - obs[AGE]))
            assert next_obs[LAST_ACTION] == rollout.actions[row, 0]
            assert step["reward"] == ticks * (10 * obs[AGENT] + next_obs[LAST_ACTION])
            assert step["start"] == (obs[AGE] == 0)
            assert step["terminated"] == (next_obs[AGE] == span and obs[AGENT] % 2 == 0)
        episodes += source.take_episodes()
    return {(episode.info["agent"], episode.length) for episode in episodes if episode.info}


# The reset test below makes the same checks of each step under "central".
@pytest.mark.parametrize("plan", ["inline", "lock-step", "actors"])
def test_each_agent_has_its_own_steps_whenever_it_requests_a_decision(plan):
    with source_for(plan) as source:
        assert checked_episodes(source) == {(agent, Street.span(agent)) for agent in range(4)}


def test_actions_are_repeated_for_each_agent_separately():
    with source_for("inline", action_repeat=2) as source:
        assert checked_episodes(source, repeat=2) == {(0, 1), (1, 2), (2, 2), (3, 3)}


@pytest.mark.parametrize("plan", ["inline", "central", "recycled"])
def test_a_reset_drops_the_steps_that_are_in_progress(plan):
    with source_for(plan, max_episode_steps=None if plan == "recycled" else 3) as source:
        episodes = checked_episodes(source)
    assert (0, 2) in episodes
    assert plan == "recycled" or max(length for _, length in episodes) <= 3


def test_training_goes_on_with_a_warning_when_there_are_more_agents_than_slots(caplog):
    with source_for("inline", max_agents=2) as source:
        assert checked_episodes(source) == {(0, 2), (1, 3)}
    assert "more agents at once than max_agents, which is 2" in caplog.text


class ScriptedAgents:
    """Each tick is a string: "a" is a request from agent a, and "A" ends that agent's episode."""

    def __init__(self, *ticks):
        self.ticks, self.resets = list(ticks), 0

    def reset(self):
        self.resets += 1
        return self.step({})

    def step(self, actions):
        return [
            (letter.lower(), AgentStep(letter, 1.0, TERMINATED if letter.isupper() else 0, None))
            for letter in self.ticks.pop(0)
        ]


def with_slots(count):
    return Spec((), (), 0, roles=(Role("", "", NO_SIDE),) * count)


def observed(results):
    return "".join(step.observation for step in results.values())


def test_an_agent_without_a_slot_joins_only_at_the_start_of_an_episode():
    adapter = AsyncAgentsAdapter(ScriptedAgents("abc", "Abc", "Cbc"), with_slots(2), 1, None)
    assert observed(adapter.reset()) == "ab"
    assert observed(adapter.step({})) == "Ab"  # A slot is free, but c is in mid-episode.
    assert observed(adapter.step({})) == "bc"


def test_the_env_is_reset_when_only_agents_without_a_slot_are_left():
    adapter = AsyncAgentsAdapter(ScriptedAgents("ab", "Ab", "b"), with_slots(1), 1, None)
    adapter.reset()
    assert (observed(adapter.step({})), adapter.env.resets) == ("Ab", 2)


def test_evaluation_counts_the_episodes_that_began_first_and_not_the_shortest(train):
    run = train(Street, steps=100)
    rows = outpace.evaluate(run, episodes=4).rows
    assert sorted(row["length"] for row in rows) == [2, 3, 4, 5]
    capped = outpace.evaluate(run, episodes=4, max_steps=4).rows
    assert sorted((row["length"], row["capped"]) for row in capped)[2:] == [(4, False), (4, True)]
