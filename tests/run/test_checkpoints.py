"""Checkpoints are exact and pruned, and a damaged one never costs the run."""

import errno
import json
from pathlib import Path

import pytest

import outpace
from envs import Anything, Counter, Endless, picture_quiz
from helpers import latest, metrics, same_arrays
from outpace import OutpaceError, UsageError
from outpace.run import checkpoints
from outpace.run.folder import RunFolder

SMALL = {"envs": 2, "rollout_steps": 100, "epochs": 2, "minibatch": 50, "check_copies": False}


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*[0-9]"))


@pytest.mark.parametrize("env", [Anything, picture_quiz])
def test_a_checkpoint_gives_back_exactly_what_the_learner_held(train, env, monkeypatch):
    held, write = [], checkpoints.write
    monkeypatch.setattr(checkpoints, "write", lambda *args: held.append(args[1]) or write(*args))
    saved = latest(train(env, steps=200, **SMALL))
    written = [checkpoint for checkpoint in held if checkpoint.optimizer][-1]  # Not the `best`.
    assert same_arrays(saved.snapshot.weights, written.snapshot.weights)
    assert same_arrays(saved.optimizer, written.optimizer)
    assert same_arrays(*(c.snapshot.normalizer.to_tensors() for c in (saved, written)))


def test_checkpoints_are_periodic_and_pruned_and_the_best_outlives_a_collapse(train):
    best = []

    def collapse(update):
        update.call("set_reward", 2.0 if update.steps < 300 else 0.0)
        if update.steps == 900:  # The final check would then replay the best in the changed env.
            best.append(RunFolder("run").checkpoints.pick("best"))

    every = {"checkpoint_every": 200, "keep_checkpoints": 2, "max_episode_steps": 2}
    run = train(Endless, steps=900, callback=collapse, out="run", **every, **SMALL)
    assert saved_steps(run) == [800, 900]
    folder = RunFolder(run).checkpoints
    assert [(checkpoint.steps, checkpoint.mean_return) for checkpoint in best] == [(300, 4)]
    assert folder.pick("800").steps == 800
    with pytest.raises(UsageError, match="latest, best, 800, 900"):
        outpace.load(run, checkpoint=700)


@pytest.mark.parametrize("damaged", ["tensors.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_skipped_and_no_row_is_doubled(train, capsys, damaged):
    run = train(Counter, steps=500, checkpoint_every=300, **SMALL)
    file = run.path / "checkpoints/step-000000000500" / damaged
    file.write_bytes(file.read_bytes()[:-3] + b"\1\2\3")
    with (run.path / "metrics.csv").open("a") as torn:
        torn.write("6")
    outpace.resume(run, steps=700, quiet=True)
    assert "damaged checkpoint" in capsys.readouterr().err
    assert [int(row["steps"]) for row in metrics(run)] == list(range(100, 800, 100))


@pytest.mark.parametrize("writes_that_fit", [4, 5])
def test_after_a_full_disk_resume_continues_from_the_last_complete_checkpoint(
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
        with pytest.raises(OutpaceError, match=r"No space left.*continue from step 200"):
            train(Counter, steps=600, checkpoint_every=200, keep_checkpoints=1, out="run", **SMALL)
    assert saved_steps("run") == [200]
    assert outpace.resume("run", quiet=True).steps == 600
    assert [int(row["steps"]) for row in metrics("run")] == list(range(100, 700, 100))


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(train):
    run = train(Counter, steps=100, **SMALL)
    details = run.path / "checkpoints/step-000000000100/checkpoint.json"
    details.write_text(json.dumps(json.loads(details.read_text()) | {"format": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        outpace.resume(run, steps=200)
    assert saved_steps(run) == [100]


def test_text_in_place_of_a_number_is_named_and_the_previous_checkpoint_is_used(train, caplog):
    run = train(Counter, steps=200, checkpoint_every=100, **SMALL)
    path = run.path / "checkpoints/step-000000000200/checkpoint.json"
    original = path.read_text()
    for name in (
        *("steps", "version", "mean_return", "progress.steps", "progress.seconds"),
        *("progress.returns", "spec.frame_stack", "shaping.hidden"),
    ):
        details, (*group, key) = json.loads(original), name.split(".")
        (details[group[0]] if group else details)[key] = "many"
        path.write_text(json.dumps(details))
        caplog.clear()
        assert latest(run).steps == 100
        assert f"{key} must be" in caplog.text
