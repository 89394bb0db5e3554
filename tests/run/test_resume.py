"""Checkpoints, and going on from them."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import outpace
from envs import Anything, Counter, Endless, bit_quiz, picture_quiz
from helpers import ENVS, latest, metrics, same_arrays
from outpace import OutpaceError, UsageError
from outpace.algorithms.on_policy_compiled import CompiledBackend
from outpace.run import checkpoints
from outpace.run.folder import RunFolder

SMALL = {"envs": 2, "rollout_steps": 100, "epochs": 2, "minibatch": 50}


def stop_at(steps):
    return lambda update: update.steps >= steps and update.stop()


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*[0-9]"))


@pytest.mark.parametrize("env", [Anything, picture_quiz])
def test_resume_goes_on_with_optimiser_normalisers_schedule_and_counters(train, env):
    whole = train(env, steps=1000, **SMALL)
    first = train(env, steps=1000, callback=stop_at(400), **SMALL)
    assert (first.steps, first.stopped_by) == (400, "callback")
    second = outpace.resume(first, callback=stop_at(9999), quiet=True)
    assert (second.steps, second.stopped_by) == (1000, "steps")
    assert second.seconds > first.seconds
    assert second.episodes > first.episodes
    for column in ("steps", "updates", "learning_rate"):
        assert [row[column] for row in metrics(second)] == [row[column] for row in metrics(whole)]
    assert latest(second).optimizer["steps"] == 10 * 2 * 2
    assert latest(second).snapshot.normalizer.moments["vector"].count == 1000


@pytest.mark.parametrize("env", [Anything, picture_quiz])
def test_a_checkpoint_gives_back_exactly_what_the_learner_held(train, env, monkeypatch):
    held, write = [], checkpoints._write
    monkeypatch.setattr(checkpoints, "_write", lambda *args: held.append(args[1]) or write(*args))
    saved = latest(train(env, steps=200, **SMALL))
    assert same_arrays(saved.snapshot.weights, held[-1].snapshot.weights)
    assert same_arrays(saved.optimizer, held[-1].optimizer)
    assert same_arrays(*(c.snapshot.normalizer.to_tensors() for c in (saved, held[-1])))


def test_train_with_resume_starts_then_continues_then_does_nothing(train):
    options = {"out": "run", "resume": True, **SMALL}
    assert train(Counter, steps=200, **options).steps == 200
    assert train(Counter, steps=300, **options).steps == 300
    Path("run/summary.json").unlink()
    done = train(lambda: pytest.fail("the simulator was started"), steps=300, **options)
    assert (done.steps, done.stopped_by) == (300, "steps")
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 300
    with pytest.raises(UsageError, match=r"gamma=0.99, not 0.5.*--init-from"):
        train(Counter, steps=400, gamma=0.5, **options)
    with pytest.raises(UsageError, match="env="):
        train(Endless, steps=400, **options)


def test_time_alone_is_the_runs_budget_and_beside_steps_it_is_one_sessions(train):
    slow = {"env_arg": {"delay": 0.002}, "resume": True, **SMALL}
    timed = train(Endless, time=0.5, out="timed", **slow)
    assert (timed.stopped_by, timed.seconds >= 0.5) == ("time", True)
    rates = [float(row["learning_rate"]) for row in metrics(timed)]
    assert rates == sorted(set(rates), reverse=True)
    assert train(Endless, time=0.5, out="timed", **slow).steps == timed.steps
    assert outpace.resume("timed", time="0.2s", quiet=True).seconds >= timed.seconds + 0.2

    first = train(Endless, time=0.1, steps=300, out="both", **slow)
    second = train(Endless, time=0.1, steps=300, out="both", **slow)
    assert first.steps < second.steps < 300
    assert outpace.resume("both", quiet=True).steps == 300


def test_resume_can_lift_a_time_limit(train):
    run = train(Endless, time=0.01, env_arg={"delay": 0.001}, **SMALL)
    lifted = outpace.resume(run, time="none", callback=stop_at(run.steps + 1), quiet=True)
    assert (run.stopped_by, lifted.stopped_by) == ("time", "callback")


def test_a_run_that_reached_its_return_is_done_until_more_is_asked_for(train):
    run = train(bit_quiz, until_return=0.8)
    assert (run.stopped_by, outpace.resume(run, quiet=True).steps) == ("return", run.steps)
    assert outpace.resume(run, steps=run.steps + 2048, quiet=True).stopped_by == "steps"


def test_what_a_file_cannot_name_is_asked_for(train):
    run = train(lambda: Counter(), steps=100, **SMALL)
    with pytest.raises(UsageError, match="Pass it again as env="):
        outpace.resume(run, steps=200)
    assert outpace.resume(run, steps=200, env=lambda: Counter(), quiet=True).steps == 200


def test_an_argument_that_a_file_cannot_hold_is_not_dropped_in_silence(train):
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


def test_an_update_that_breaks_off_leaves_the_weights_and_optimiser_from_before_it(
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


def test_rollouts_grow_and_only_a_remnant_gets_less_than_the_rate(train):
    growing = {"first_rollout_steps": 10, "rollout_steps": 30, "lr_schedule": "constant"}
    rows = metrics(train(Counter, steps=1373, envs=1, learning_rate=0.01, **growing))
    assert np.diff([0, *(int(row["steps"]) for row in rows)]).tolist() == [10] * 64 + [20] * 32 + [
        30
    ] * 3 + [3]
    assert [row["learning_rate"] for row in rows] == ["0.01"] * 99 + ["0.001"]


def test_checkpoints_are_periodic_and_pruned_and_the_best_outlives_a_collapse(train):
    def collapse(update):
        update.call("set_reward", 1.0 if update.steps < 300 else 0.0)

    every = {"checkpoint_every": 200, "keep_checkpoints": 2, "max_episode_steps": 2}
    run = train(Endless, steps=900, callback=collapse, **every, **SMALL)
    assert saved_steps(run) == [800, 900]
    folder = RunFolder(run).checkpoints
    assert (folder.pick("best").steps, folder.pick("best").mean_return) == (300, 2)
    assert folder.pick("800").steps == 800
    with pytest.raises(UsageError, match="latest, best, 300, 800, 900"):
        outpace.load(run, checkpoint=700)


@pytest.mark.parametrize("damaged", ["tensors.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_passed_over_and_no_row_is_doubled(train, capsys, damaged):
    run = train(Counter, steps=500, checkpoint_every=300, **SMALL)
    file = run.path / "checkpoints/step-000000000500" / damaged
    file.write_bytes(file.read_bytes()[:-3] + b"\1\2\3")
    with (run.path / "metrics.csv").open("a") as torn:
        torn.write("6")
    outpace.resume(run, steps=700, quiet=True)
    assert "damaged checkpoint" in capsys.readouterr().err
    assert [int(row["steps"]) for row in metrics(run)] == list(range(100, 800, 100))
    charted = [event.step for event in EventAccumulator(str(run.path)).Reload().Scalars("entropy")]
    assert (charted == sorted(set(charted)), charted[0], charted[-1]) == (True, 100, 700)


@pytest.mark.parametrize("writes_that_fit", [4, 5])
def test_after_a_full_disk_resume_goes_on_from_the_last_whole_checkpoint(
    train, monkeypatch, writes_that_fit
):
    room, write = iter(range(writes_that_fit)), checkpoints.write_durably

    def write_until_full(path, data):
        if next(room, None) is None:
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_durably", write_until_full)
        with pytest.raises(OutpaceError, match=r"No space left.*go on from step 200"):
            train(Counter, steps=600, checkpoint_every=200, keep_checkpoints=1, out="run", **SMALL)
    assert saved_steps("run") == [200]
    assert outpace.resume("run", quiet=True).steps == 600
    assert [int(row["steps"]) for row in metrics("run")] == list(range(100, 700, 100))


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(train):
    run = train(Counter, steps=200, **SMALL)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint yet"):
        outpace.load(run)
    assert outpace.resume(run, quiet=True).steps == 200
    assert [row["steps"] for row in metrics(run)] == ["100", "200"]


def test_a_second_writer_is_refused(train):
    def intrude(update):
        with pytest.raises(UsageError, match="Another process"):
            outpace.resume("run")

    assert train(Counter, steps=100, out="run", callback=intrude, **SMALL).stopped_by == "steps"


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(train):
    run = train(Counter, steps=100, **SMALL)
    details = run.path / "checkpoints/step-000000000100/checkpoint.json"
    details.write_text(json.dumps(json.loads(details.read_text()) | {"format": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        outpace.resume(run, steps=200)
    assert saved_steps(run) == [100]
