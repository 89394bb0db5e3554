"""Resuming a run."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import outpace
from envs import Anything, Counter, Endless, bit_quiz, picture_quiz
from helpers import ENVS, latest, metrics, same_arrays
from outpace import UsageError
from outpace.algorithms.on_policy_compiled import CompiledBackend
from outpace.config.schema import Settings
from outpace.run.budget import Budget
from outpace.run.progress import Progress
from outpace.training.resume_settings import for_rerun, for_resume

SMALL = {"envs": 2, "rollout_steps": 100, "epochs": 2, "minibatch": 50, "check_copies": False}


def stop_at(steps):
    return lambda update: update.steps >= steps and update.stop()


@pytest.mark.parametrize("env", [Anything, picture_quiz])
def test_resume_keeps_the_optimiser_normalisers_schedule_and_counters(train, env):
    uninterrupted = train(env, steps=1000, **SMALL)
    first = train(env, steps=1000, callback=stop_at(400), **SMALL)
    assert (first.steps, first.stopped_by) == (400, "callback")
    second = outpace.resume(first, callback=stop_at(9999), quiet=True)
    assert (second.steps, second.stopped_by) == (1000, "steps")
    assert second.seconds > first.seconds
    assert second.episodes > first.episodes
    for column in ("steps", "updates", "learning_rate"):
        assert [row[column] for row in metrics(second)] == [
            row[column] for row in metrics(uninterrupted)
        ]
    assert latest(second).optimizer["steps"] == 10 * 2 * 2
    assert latest(second).snapshot.normalizer.moments["vector"].count == 1000


def test_train_with_resume_starts_then_continues_then_does_nothing(train):
    options = {"out": "run", "resume": True, **SMALL}
    assert train(Counter, steps=200, **options).steps == 200
    assert train(Counter, steps=300, **options).steps == 300
    Path("run/summary.json").unlink()
    done = train(lambda: pytest.fail("the simulator was started"), steps=300, **options)
    assert (done.steps, done.stopped_by) == (300, "steps")
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 300
    with pytest.raises(UsageError, match=r"gamma=0.995, not 0.5.*--init-from"):
        train(Counter, steps=400, gamma=0.5, **options)
    with pytest.raises(UsageError, match="env="):
        train(Endless, steps=400, **options)


def test_a_run_that_reached_its_return_is_done_until_more_is_asked_for(train):
    run = train(bit_quiz, until_return=0.8)
    assert (run.stopped_by, outpace.resume(run, quiet=True).steps) == ("return", run.steps)
    assert outpace.resume(run, steps=run.steps + 2048, quiet=True).stopped_by == "steps"


@pytest.mark.parametrize(("new", "target"), [({}, None), ({"until_return": 9.0}, 9.0)])
def test_more_steps_drop_the_target_that_was_reached_and_keep_a_new_one(new, target):
    reached = Progress(steps=500, episodes=100, returns=[5.0] * 100)
    settings = for_resume({"until_return": 4.0}, {"steps": 900, **new}, reached)
    assert settings["until_return"] == target


def test_what_a_file_cannot_name_is_asked_for(train):
    run = train(lambda: Counter(), steps=100, **SMALL)
    with pytest.raises(UsageError, match="Pass it again as env="):
        outpace.resume(run, steps=200)
    assert outpace.resume(run, steps=200, env=lambda: Counter(), quiet=True).steps == 200


def test_an_argument_that_a_file_cannot_hold_must_be_passed_again(train):
    args = {"reward": np.ones(1) * 3, "delay": np.float32(0)}
    run = train(Endless, env_arg=args, steps=100, max_episode_steps=1, **SMALL)
    with pytest.raises(UsageError, match=r"env_arg=\{'reward'"):
        outpace.resume(run, steps=200, env=Endless)
    assert outpace.resume(run, steps=200, env_arg={"reward": 3}, quiet=True).mean_return == 3


def test_a_requeued_job_may_find_its_code_in_another_folder(train):
    for steps in (100, 200):
        Path(f"job{steps}").mkdir()
        env = shutil.copy(ENVS, f"job{steps}/sim.py") + ":Counter"
        assert train(env, steps=steps, out="run", resume=True, **SMALL).steps == steps


def test_an_update_that_is_interrupted_leaves_the_weights_and_optimiser_from_before_it(
    train, monkeypatch
):
    before, fit, calls = latest(train(Counter, steps=100, **SMALL)), CompiledBackend.fit, []

    def fit_then_break(*args):
        calls.append(fit(*args))
        if len(calls) == 3:  # The first is the warm-up.
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(CompiledBackend, "fit", fit_then_break)
    with pytest.raises(KeyboardInterrupt):
        train(Counter, steps=200, out="run", **SMALL)
    assert same_arrays(latest("run").snapshot.weights, before.snapshot.weights)
    assert same_arrays(latest("run").optimizer, before.optimizer)


def test_rollouts_grow_and_only_a_short_last_one_gets_a_lower_rate(train):
    growing = {"first_rollout_steps": 10, "rollout_steps": 30, "lr_schedule": "constant"}
    rows = metrics(train(Counter, steps=1373, envs=1, learning_rate=0.01, **growing))
    sizes = np.diff([0, *(int(row["steps"]) for row in rows)]).tolist()
    assert sizes == [10] * 64 + [20] * 32 + [30] * 3 + [3]
    assert [row["learning_rate"] for row in rows] == ["0.01"] * 99 + ["0.001"]


def test_a_second_writer_is_refused(train):
    def resume_it(update):
        with pytest.raises(UsageError, match="Another process"):
            outpace.resume("run")

    assert train(Counter, steps=100, out="run", callback=resume_it, **SMALL).stopped_by == "steps"


@pytest.mark.parametrize(
    ("merge", "saved", "new", "total_seconds"),
    [
        (for_rerun, {"time": 30}, {"time": 30}, 30),
        (for_rerun, {"time": 30, "steps": 900}, {"time": 30, "steps": 900}, 130),
        (for_resume, {"time": 30}, {}, 30),
        (for_resume, {"time": 30}, {"time": 5}, 105),
        (for_resume, {"time": 30}, {"time": None}, math.inf),
        (for_resume, {"time": 30, "steps": 900}, {}, math.inf),
        (for_resume, {"time": 30, "steps": 900}, {"time": 5}, 105),
    ],
)
def test_time_limits_the_run_or_only_the_session(merge, saved, new, total_seconds):
    progress = Progress(seconds=100)
    assert Budget.of(Settings.of(merge(saved, new, progress)), progress).seconds == total_seconds


def test_a_run_stops_at_its_time_limit_and_resume_can_remove_the_limit(train):
    run = train(Endless, time=0.05, out="run", **SMALL)
    assert (run.stopped_by, run.seconds >= 0.05) == ("time", True)
    assert train(Endless, time=0.05, out="run", resume=True, **SMALL).steps == run.steps
    resumed = outpace.resume(run, time="none", callback=stop_at(run.steps + 1), quiet=True)
    assert resumed.stopped_by == "callback"


@pytest.mark.parametrize(
    ("saved", "new", "kept"),
    [
        ({"plan": "central", "workers": 1, "step_timeout": 99}, {"plan": "inline"}, {}),
        ({"plan": "inline", "envs": 2}, {"workers": 1}, {"envs": 2}),
        ({"plan": "central", "workers": 2}, {"envs": 1}, {"plan": "central"}),
        ({"plan": "inline", "envs": 2}, {"max_copies": 1}, {"plan": "inline"}),
    ],
)
def test_a_new_setting_replaces_the_saved_ones_that_conflict_with_it(saved, new, kept):
    assert for_rerun(saved, new, Progress()) == kept | new


def test_a_run_that_had_workers_resumes_inline(train):
    train(Counter, steps=100, out="run", plan="central", workers=1, **SMALL)
    assert train(Counter, steps=200, out="run", resume=True, plan="inline").steps == 200
