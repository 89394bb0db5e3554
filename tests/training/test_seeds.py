"""`--seeds`: a group of runs with the same settings."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import outpace
from helpers import SIMS, cli, command, living, wait_for
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.utils.machine import usable_cores


def settings_of(group):
    return [folder.settings() for folder in RunFolder(group).seeds()]


def test_seeds_differ_in_nothing_else_even_where_the_planner_would(train, monkeypatch):
    def fewer_cores(update):
        monkeypatch.setattr("outpace.planner.planning.usable_cores", lambda: 1)

    group = train("CartPole-v1", seeds=3, seed=7, steps=600, plan="auto", callback=fewer_cores)
    assert [run.path.name for run in group] == ["seed-0", "seed-1", "seed-2"]
    first, *others = settings_of(group)
    assert others == [first | {"seed": 8}, first | {"seed": 9}]
    assert len({run.mean_return for run in group}) == 3


def test_a_group_goes_on_only_with_resume_and_can_grow(train):
    train("CartPole-v1", seeds=2, steps=300, out="group")
    with pytest.raises(outpace.UsageError, match="--seeds and --resume"):
        train("CartPole-v1", seeds=2, steps=300, out="group")
    with pytest.raises(outpace.UsageError, match="repeat their train command"):
        outpace.resume("group")
    with pytest.raises(outpace.UsageError, match="holds a run with gamma"):
        train("CartPole-v1", seeds=2, steps=600, out="group", resume=True, gamma=0.5)
    group = train("CartPole-v1", seeds=3, steps=600, out="group", resume=True)
    assert [run.steps // 100 for run in group] == [6] * 3
    assert [len(journal.sessions(run.path / "journal.jsonl")) for run in group] == [2, 2, 1]


def test_a_new_seed_does_not_inherit_what_one_seed_changed_later(train):
    train("CartPole-v1", seeds=2, steps=300, out="group")
    outpace.resume("group/seed-0", steps=600, gamma=0.5, quiet=True)
    group = train("CartPole-v1", seeds=3, steps=600, out="group", resume=True)
    assert [each["gamma"] for each in settings_of(group)] == [0.5, 0.995, 0.995]
    other = train("CartPole-v1", steps=600, gamma=0.9)
    found = outpace.compare([group, other]).groups
    assert [each["settings"]["gamma"] for each in found] == ["mixed", 0.9]


@pytest.mark.integration
def test_the_command_prints_one_object_and_a_usage_error_only_once():
    options = "train", "CartPole-v1", "--seeds=2", "--steps=2000", "--json"
    done = cli(*options, "--out=group")
    assert [run["steps"] >= 2000 for run in json.loads(done.stdout)["runs"]] == [True, True]
    assert [each["seed"] for each in settings_of("group")] == [0, 1]
    refused = cli(*options, "--algo=sac", "--set=rollout_steps=1", "--init-from=group/seed-0")
    assert refused.returncode == 2
    assert "seed-1" not in refused.stderr


@pytest.mark.integration
@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, seeds take turns")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_seeds_that_fit_train_side_by_side_and_end_with_the_command(name):
    options = "--seeds=3", "--time=10m", "--plan=inline", "--set=overlap=false", "--out=group"
    with subprocess.Popen(command("train", "CartPole-v1", *options)) as trainer:
        try:
            wait_for(lambda: any(Path("group/seed-1/checkpoints").glob("step-*")))
            assert not Path("group/seed-0/summary.json").exists()
            children = [each.pid for each in psutil.Process(trainer.pid).children(recursive=True)]
        finally:
            os.kill(trainer.pid, signal.Signals[name])
    wait_for(lambda: not living(children))
    if name == "SIGINT":
        assert trainer.returncode == 130
        summary = json.loads(Path("group/seed-1/summary.json").read_text())
        assert summary["stopped_by"] == "signal"


@pytest.mark.integration
def test_seeds_whose_instances_could_share_a_port_take_turns():
    options = "--seeds=2", "--time=4s", "--plan=inline", "--set=overlap=false", "--out=group"
    assert cli("train", f"{SIMS}:Sim", *options).returncode == 0
    [session] = journal.sessions(Path("group/seed-1/journal.jsonl"))
    assert session["time"] > Path("group/seed-0/summary.json").stat().st_mtime
