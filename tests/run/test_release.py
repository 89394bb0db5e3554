"""Runs that the first release stored still open and act the same. `release/make.py` made them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import outpace
from helpers import cli, latest
from outpace.data.replay import Replay
from outpace.run.folder import RunFolder
from release import release_envs

STORED = Path(__file__).parents[1] / "release/stored"
RUNS = sorted(path.stem for path in STORED.glob("*.json"))
WITH_A_REPLAY = [name for name in RUNS if (STORED / name / "replay").exists()]
# Another processor rounds float32 differently.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def copied(name):
    """Copy a stored folder and its env to the working directory."""
    shutil.copy(release_envs.__file__, ".")
    return Path(shutil.copytree(STORED / name, name))


def expected(name):
    return json.loads((STORED / f"{name}.json").read_text())


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_begins_with(path, stored):
    """Compare only the stored columns, since new ones may have been added."""
    before, after = rows(stored), rows(path)
    assert [{key: row[key] for key in before[0]} for row in after[: len(before)]] == before
    assert len(after) > len(before)


def test_a_resumed_run_gets_none_of_the_later_defaults():
    run = outpace.resume(copied("ppo"), time="0.1s", steps=10**6, quiet=True)
    settings = RunFolder(run).settings()
    assert (settings["stall_recovery"], settings["target_kl"]) == (False, None)


def test_every_algorithm_is_stored():
    assert {name.split("_")[0] for name in RUNS} == {"ppo", "impala", "sac", "rainbow"}
    assert WITH_A_REPLAY == ["rainbow", "sac", "sac_goals"]


@pytest.mark.parametrize("checkpoint", ["latest", "best"])
@pytest.mark.parametrize("name", RUNS)
def test_a_loaded_policy_gives_the_same_actions_and_values(name, checkpoint):
    policy, then = outpace.load(copied(name), checkpoint=checkpoint), expected(name)
    now = release_envs.answers(policy, release_envs.episodes(then["env"]))
    for key, numbers in then[checkpoint].items():
        np.testing.assert_allclose(now[key], numbers, **CLOSE)


@pytest.mark.parametrize("name", RUNS)
def test_an_evaluation_gives_the_same_rows_and_records(name, monkeypatch):
    # The release seeded only the first episode.
    monkeypatch.setattr("outpace.collect.factory.can_seed_every_episode", lambda _: False)
    evaluation = outpace.evaluate(copied(name), episodes=2, record="records")
    for now, then in zip(evaluation.rows, expected(name)["evaluation"], strict=True):
        assert now["length"] == then["length"]
        np.testing.assert_allclose(now["return"], then["return"], **CLOSE)
    for record in ("episode-000.npz", "episode-001.npz"):
        with (
            np.load(f"records/{record}") as now,
            np.load(STORED / "records" / name / record) as then,
        ):
            for key in set(then) - {"format"}:
                assert (now[key].dtype, now[key].shape) == (then[key].dtype, then[key].shape)
                np.testing.assert_allclose(now[key], then[key], **CLOSE, err_msg=key)


@pytest.mark.parametrize("name", RUNS)
def test_an_exported_policy_gives_the_same_actions(name):
    outpace.export(copied(name), "policy.onnx")
    session, then = onnxruntime.InferenceSession("policy.onnx"), expected(name)
    shapes = {port.name: port.shape[1:] for port in session.get_inputs()}
    names, actions = [port.name for port in session.get_outputs()], []
    for episode in release_envs.episodes(then["env"]):
        state = np.zeros(shapes.get("state", ()), np.float32)
        for observation, mask in episode:
            given = {"observation": observation, "action_mask": mask, "state": state}
            if isinstance(observation, dict):
                given |= {f"observation.{key}": part for key, part in observation.items()}
            batch = session.run(None, {key: np.asarray(given[key])[None] for key in shapes})
            outputs = {key: output[0] for key, output in zip(names, batch, strict=True)}
            state = outputs.pop("next_state", state)
            actions.append(release_envs.numbers(outputs))
    np.testing.assert_allclose(actions, then["latest"]["actions"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_its_policy_and_every_row(name):
    run, then = copied(name), expected(name)
    before = latest(run).progress
    # Two more steps, at the very end of the schedule, hardly move the policy.
    assert outpace.resume(run, steps=then["steps"] + 2, quiet=True).steps == then["steps"] + 2
    usual = release_envs.episodes(then["env"], spreads=(1, 1))
    values = release_envs.answers(outpace.load(run), usual)["values"]
    stored = then["latest"]["values"][: len(values)]
    np.testing.assert_allclose(
        values, stored, atol=0.1 * np.std(stored) + 0.01 * np.abs(stored).max()
    )

    assert outpace.resume(run, steps=then["steps"] + 130, quiet=True).episodes > before.episodes
    assert latest(run).progress.updates > before.updates
    for table in (STORED / name).glob("*.csv"):
        assert_begins_with(run / table.name, table)
    journal = (STORED / name / "journal.jsonl").read_bytes()
    assert (run / "journal.jsonl").read_bytes().startswith(journal)


@pytest.mark.parametrize("name", WITH_A_REPLAY)
def test_a_replay_keeps_every_row_through_a_resume(name):
    run = copied(name)
    outpace.resume(run, steps=expected(name)["steps"] + 16, quiet=True)
    replay = Replay(latest(run).snapshot.normalizer.spec, 1000)
    replay.load(run / "replay")
    for part in (STORED / name / "replay").glob("*-*-*.safetensors"):
        kind, first, last = part.stem.split("-")
        ring = {"rows": replay._rows, "relabelled": replay._relabelled}[kind]
        numbers, then = np.arange(int(first), int(last) + 1), safetensors.numpy.load_file(part)
        assert ring.holds(numbers).all()
        assert ring.count > numbers[-1]
        for key in then.keys() - {"format", "crc32"}:
            np.testing.assert_array_equal(ring.columns[key][numbers], then[key])


def test_a_new_run_starts_from_a_stored_one(train):
    run = train("release_envs:Choices", init_from=copied("ppo"), steps=64, learning_rate=0)
    usual = release_envs.episodes("Choices", spreads=(1, 1))
    actions = release_envs.answers(outpace.load(run), usual)["actions"]
    same = np.equal(actions, expected("ppo")["latest"]["actions"][: len(actions)])
    assert same.mean() > 0.8  # Its statistics have moved a little.


@pytest.mark.parametrize("time", ["30s", pytest.param("50s", marks=pytest.mark.integration)])
def test_a_study_continues_with_every_trial(time):
    study = copied("study")
    then = json.loads((study / "summary.json").read_text())
    (study / "config.yaml").write_text("# Edited.")
    result = cli(*release_envs.TUNE.split(), "--time", time, "--json")
    assert result.returncode == 0, result.stderr
    assert (study / "config.old-1.yaml").read_text() == "# Edited."
    assert "time:" not in (study / "config.yaml").read_text()
    trials = json.loads(result.stdout)["trials"]
    kept = zip(trials, then["trials"], strict=False)
    assert [{key: now[key] for key in before} for now, before in kept] == then["trials"]
    assert time == "30s" or len(trials) > len(then["trials"])
    for trial in then["trials"]:
        assert rows(study / trial["run"] / "metrics.csv") == rows(
            STORED / "study" / trial["run"] / "metrics.csv"
        )
        outpace.load(study / trial["run"])


def test_the_config_of_a_study_or_a_run_trains(train):
    for name in ("study", "ppo_memory"):
        assert train(None, config=copied(name) / "config.yaml", steps=16).steps == 16
