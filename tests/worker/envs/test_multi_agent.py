"""Multi-agent envs, whose agents share a policy and may join and leave."""

import contextlib
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.classic.rps import rps

import outpace
from helpers import actor_pool_for, collector_for, latest, open_pool, open_workers, same_arrays
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.pettingzoo import ParallelEnvAdapter
from tasks import Lobby

INSTANCE, AGENT, AGE, BIT = range(4)
BEST = 3.5  # The mean length of the four agents' episodes.
slow = partial(pytest.param, marks=pytest.mark.integration)


@contextlib.contextmanager
def source_for(plan, args=None, **preprocessing):
    if plan == "inline":
        yield collector_for(open_pool(Lobby, 3, args=args, **preprocessing))
        return
    with open_workers(Lobby, 3, 2, args, **preprocessing) as workers:
        if plan == "actors":
            yield actor_pool_for(workers)
        else:
            options = {"lock_step": plan == "lock-step", "threaded": plan == "threads"}
            recycle = 2 if plan == "recycled" else None
            yield collector_for(WorkerPool(workers, recycle_episodes=recycle, **options))


def check_steps(source, until):
    ages, episodes = defaultdict(int), []
    while not until(episodes):
        rollout = source.collect(9)
        vectors = rollout.observations.vector
        for row in rollout.steps():
            step, obs, next_obs = (
                rollout.table[row],
                vectors[row],
                vectors[rollout["successor"][row]],
            )
            assert obs[AGE] == (0 if step["start"] else ages[step["trajectory"]])
            assert (*next_obs[:AGE], next_obs[AGE] - 1) == tuple(obs[:BIT])
            assert step["trajectory"] // rollout.spec.agents == obs[INSTANCE]
            assert step["reward"] == (rollout.actions[row, 0] == obs[BIT])
            over, odd = next_obs[AGE] == obs[AGENT] + 2, obs[AGENT] % 2
            assert (step["terminated"], step["truncated"]) == (over and not odd, over and odd)
            ages[step["trajectory"]] = next_obs[AGE]
        episodes += source.take_episodes()
    assert {(e.info["agent"], e.length) for e in episodes} == {(i, i + 2) for i in range(4)}


# The crash test below makes the same checks under "central" and "lock-step".
@pytest.mark.parametrize("plan", ["inline", "threads", "recycled", "actors"])
def test_each_agent_has_its_own_episodes_actions_and_rewards(plan):
    with source_for(plan) as source:
        check_steps(source, lambda episodes: len(episodes) > 60)


@pytest.mark.parametrize("plan", ["central", slow("lock-step"), slow("actors")])
def test_a_crash_does_not_mix_up_the_episodes_of_agents(plan):
    with source_for(plan, {"fails_at": 12}) as source:
        check_steps(source, lambda episodes: source.restarts > 1 and len(episodes) > 30)


def test_new_agents_take_the_slots_of_agents_that_left():
    with source_for("inline", {"listed": False}, max_agents=2 + 1) as source:
        check_steps(source, lambda episodes: len(episodes) > 60)


def test_an_action_repeats_until_an_agent_joins_or_leaves_and_a_limit_ends_every_episode():
    with source_for("inline", {"agents": 2}, action_repeat=2, max_episode_steps=2) as source:
        rollout = source.collect(30)
    vectors, steps = rollout.observations.vector, rollout.steps()
    moves = np.column_stack(
        [vectors[steps, AGENT : AGE + 1], vectors[rollout["successor"][steps], AGE]]
    )
    assert set(map(tuple, moves)) == {(0, 0, 1), (0, 1, 2), (1, 0, 1), (1, 1, 3)}


@pytest.mark.parametrize(
    ("plan", "settings"),
    [
        ("auto", {}),
        ("inline", {"algo": "rainbow", "hidden": [32, 32], "minibatch": 32, "steps": 4000}),
        slow("central", {"algo": "impala", "envs": 2}),
        slow("actors", {"recurrent": True, "eval_every": 2000}),
    ],
)
def test_a_shared_policy_is_learnt_and_evaluated(train, plan, settings):
    settings = {"steps": 6000, "env_arg": {"masked": True}, "gamma": 0.5} | settings
    assert outpace.evaluate(train(Lobby, env_arg={"masked": True}, steps=1)).mean_return < 3
    result = outpace.evaluate(train(Lobby, plan=plan, **settings), episodes=8)
    assert (result.mean_return, result.episodes, len(result.rows)) == (BEST, 8, 8 * 4)


def test_evaluation_scores_every_agent_and_caps_long_episodes(train):
    run = train(Lobby, steps=1)
    whole, cut = (outpace.evaluate(run, episodes=1, max_steps=limit).rows for limit in (99, 3))
    assert [row["length"] for row in whole] == [2, 3, 4, 5]
    assert [(row["agent"], row["length"], row["capped"]) for row in cut] == [
        ("0", 2, False),
        ("1", 3, False),
        ("2", 2, True),
        ("3", 1, True),
    ]


class WithMaskMethod(Lobby):
    def action_space(self, agent):
        return Discrete(3)

    def action_masks(self):
        return {agent: [True, True, False] for agent in self.agents}


def test_masks_may_come_from_a_method():
    rollout = collector_for(open_pool(WithMaskMethod)).collect(50)
    assert (rollout.invalid_actions[rollout.steps()] == [False, False, True]).all()
    unmasked = open_pool(WithMaskMethod, action_masks=False)
    unmasked.reset(0)
    assert not unmasked.slots.current.invalid_actions.any()


def test_the_weights_do_not_depend_on_the_number_of_workers(train):
    runs = [train(Lobby, envs=2, workers=n, deterministic=True, steps=600) for n in (1, 2)]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))


@pytest.mark.parametrize("env", [rps.parallel_env, rps.env])
def test_a_pettingzoo_env_whose_agents_act_together_trains_in_either_form(train, env):
    run = train(env, steps=600, self_play=False)
    assert (run.episodes, run.mean_return) == (40, 0)


@pytest.mark.integration
def test_the_doctor_examines_a_pettingzoo_env():
    assert outpace.doctor(rps.parallel_env).plan


class PassesKeywordsOn(Lobby):
    def reset(self, **keywords):
        self.kwargs = keywords
        return super().reset(**keywords)


def test_an_env_that_takes_any_keyword_is_given_its_seed():
    adapter = ParallelEnvAdapter(PassesKeywordsOn(), repeat=1, tick_limit=None)
    adapter.reset(seed=7)
    assert adapter.env.kwargs == {"seed": 7}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (partial(Lobby, listed=False), {}, "--set max_agents=N"),
        (Lobby, {"max_agents": 1}, "more than 1 agents at once"),
    ],
)
def test_an_unsupported_multi_agent_env_is_refused_with_the_reason(train, env, settings, message):
    with pytest.raises(outpace.OutpaceError, match=message):
        train(env, steps=100, **settings)
