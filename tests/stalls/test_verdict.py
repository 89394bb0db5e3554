"""The summary says how learning went, and why a run stalled."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stall_envs import Cue, LostExit, Pit, Slope

import outpace
from helpers import open_pool
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.run.learning_record import LearningRecord
from outpace.stalls import curve
from outpace.stalls.evidence import Evidence
from outpace.stalls.memory import share_explained_by_the_past
from outpace.stalls.recent_steps import RecentSteps


def verdict(run):
    return run.learning["state"], [finding["kind"] for finding in run.learning["findings"]]


def test_a_run_goes_from_too_early_through_improving_to_converged(train):
    assert verdict(train("CartPole-v1", steps=500)) == ("too_early", [])
    assert verdict(train("CartPole-v1", steps=16_000, learning_rate=1e-4)) == (
        "improving",
        ["more_steps"],
    )
    run = train(Cue, steps=20_000)
    assert verdict(run) == ("converged", [])
    assert run.learning["random_return"] == pytest.approx(4, abs=1.5)
    assert json.loads((run.path / "summary.json").read_text())["learning"] == run.learning
    assert outpace.resume(run, quiet=True).learning == run.learning


def test_a_run_with_no_reward_says_so_before_any_advice_on_speed(train):
    run = train(Slope, env_arg={"prize": 0.0}, steps=12_000)
    assert verdict(run) == ("stalled", ["no_reward"])
    assert str(run).index("No reward was ever seen") < str(run).index("Where the time went")


@pytest.mark.parametrize(("shown", "cause"), [("first", "memory"), ("never", "at_chance")])
def test_a_memory_is_advised_only_if_the_past_holds_the_answer(train, shown, cause):
    assert verdict(train(Cue, env_arg={"shown": shown}, steps=20_000)) == ("stalled", [cause])


def steps_of_noise(episode_length):
    spec, rng = open_pool(Cue).spec, np.random.default_rng(0)
    rollout = Rollout(spec, 16_000)
    rollout.size = 16_000
    rollout["start"][::episode_length] = True
    rollout.observations.vector[:] = rng.normal(size=(16_000, 2))
    return rollout


def suggests_a_memory(rollout):
    recent = RecentSteps(rollout.spec)
    recent.add(rollout, np.arange(rollout.size))
    return share_explained_by_the_past(recent, Normalizer.unknown(rollout.spec, False)) >= 0.4


@pytest.mark.parametrize("lag", range(5))
def test_a_reward_that_depends_on_a_recent_observation_is_evidence_for_a_memory(lag):
    rollout = steps_of_noise(200)
    rollout["reward"][:] = np.roll(rollout.observations.vector[:, 0], lag)
    assert suggests_a_memory(rollout) == (lag > 0)


@pytest.mark.parametrize(("episode_length", "is_evidence"), [(2000, False), (200, True)])
def test_only_frequent_failures_are_evidence_for_a_memory(episode_length, is_evidence):
    rollout = steps_of_noise(episode_length)
    rollout["reward"][:], rollout["terminated"][episode_length - 1 :: episode_length] = 1, True
    steps_left = episode_length - np.arange(rollout.size) % episode_length
    rollout.observations.vector[:, 0] += 2.0 * (steps_left < 25)  # Only a mean shows it clearly.
    assert suggests_a_memory(rollout) == is_evidence


@pytest.mark.parametrize(
    ("random_returns", "is_at_chance"), [([1, -1] * 4, False), ([0.1, -0.1] * 4, True)]
)
def test_a_few_lucky_random_episodes_do_not_outweigh_a_clear_rise(random_returns, is_at_chance):
    record = LearningRecord(random_returns=random_returns, has_measured_random_play=True)
    for steps in range(1024, 50_000, 1024):
        curve.add(record.returns, steps, [1] * (150 if steps < 2000 else 240) + [-1] * 260)
    evidence = Evidence(record, RecentSteps(open_pool(Cue).spec), steps)
    assert evidence.is_at_chance == is_at_chance


@pytest.mark.parametrize(("rise", "is_tested"), [(0.4, True), (4.0, False)])
def test_a_tiny_rise_does_not_rule_out_the_test_for_a_memory(rise, is_tested):
    record = LearningRecord(random_returns=[0.0] * 8, has_measured_random_play=True)
    for steps in range(1024, 100_000, 1024):
        level = 1 + rise * steps / 100_000
        curve.add(record.returns, steps, [level - 1, level + 1] * 100)
    evidence = Evidence(record, RecentSteps(open_pool(Cue).spec), steps)
    assert evidence.is_rising
    assert evidence.may_need_memory == is_tested


def test_a_few_large_rewards_are_no_evidence_for_a_memory():
    rollout = steps_of_noise(1600)
    rollout["reward"][:] = rollout.observations.vector[:, 0]
    for crash in range(200, 16_000, 400):
        rollout.observations.vector[crash - 1, 1], rollout["reward"][crash] = 9, -100
    assert not suggests_a_memory(rollout)


def test_episodes_that_never_end_are_named(train):
    state, findings = verdict(train(Pit, steps=20_000, stall_recovery=False))
    assert state == "stalled"
    assert "endless_episodes" in findings


def test_one_lucky_ending_does_not_hide_that_the_goal_is_never_found_again(train):
    run = train(LostExit, steps=12_000)
    assert run.episodes > 0
    assert "curiosity" in [decision["kind"] for decision in run.learning["decisions"]]
    assert verdict(run) == ("stalled", ["no_reward", "endless_episodes"])


@given(st.lists(st.lists(st.floats(-1e6, 1e6), max_size=5), min_size=1, max_size=200))
def test_a_curve_stays_short_and_loses_no_value(rollouts):
    blocks = []
    for number, returns in enumerate(rollouts, 1):
        curve.add(blocks, 1000 * number, returns)
    pooled = curve.Sample.pooled(curve.Sample(*block[1:]) for block in blocks)
    expected = curve.Sample.of([each for returns in rollouts for each in returns])
    assert pooled == pytest.approx(expected, rel=1e-6, abs=1e-3)
    assert len(blocks) < 40
