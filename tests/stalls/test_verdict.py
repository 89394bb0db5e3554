"""The summary says how learning went, and why a run stalled."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stall_envs import Cue, Pit, Slope

import outpace
from helpers import open_pool
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.stalls import curve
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


def test_a_few_large_rewards_are_no_evidence_for_a_memory():
    spec, rng = open_pool(Cue).spec, np.random.default_rng(0)
    rollout, recent = Rollout(spec, 16_000), RecentSteps(spec)
    rollout.size = 16_000
    rollout["start"][::1600] = True
    rollout.observations.vector[:] = rng.normal(size=(16_000, 2))
    rollout["reward"][:] = rollout.observations.vector[:, 0]
    for crash in range(200, 16_000, 400):
        rollout.observations.vector[crash - 1, 1], rollout["reward"][crash] = 9, -100
    recent.add(rollout, np.arange(16_000))
    assert share_explained_by_the_past(recent, Normalizer.unknown(spec, enabled=False)) < 0.4


def test_episodes_that_never_end_are_named(train):
    state, findings = verdict(train(Pit, steps=20_000, stall_recovery=False))
    assert state == "stalled"
    assert "endless_episodes" in findings


@given(st.lists(st.lists(st.floats(-1e6, 1e6), max_size=5), min_size=1, max_size=200))
def test_a_curve_stays_short_and_loses_no_value(rollouts):
    blocks = []
    for number, returns in enumerate(rollouts, 1):
        curve.add(blocks, 1000 * number, returns)
    pooled = curve.Sample.pooled(curve.Sample(*block[1:]) for block in blocks)
    expected = curve.Sample.of([each for returns in rollouts for each in returns])
    assert pooled == pytest.approx(expected, rel=1e-6, abs=1e-3)
    assert len(blocks) < 40
