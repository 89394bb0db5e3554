"""`outpace tune` from the command line, with real trials."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import outpace
from games import Nim
from helpers import ENVS, SIMS, cli, command, living, wait_for
from outpace.tools.tune import command as tune_command
from outpace.tools.tune.search import Search
from outpace.tools.tune.trials import PRUNED
from sims import events

QUIZ = f"{ENVS}:bit_quiz"


def tune(given, space=None, trial_time=None, jobs="1", out="study"):
    options = tune_command.Options(space, bool(space), trial_time, jobs)
    return tune_command.tune(given, out, options, time.perf_counter())


@pytest.fixture
def trials_take_100_seconds(monkeypatch):
    """Charge the budget by the trial, so that a busy machine runs as many as an idle one."""
    seconds = property(lambda search: 100.0 * sum(bool(t.outcome) for t in search.study.trials))
    monkeypatch.setattr(Search, "seconds", seconds)
    monkeypatch.setattr("outpace.tools.tune.schedule.Schedule._rerun_seconds", lambda *_: 99.0)


@pytest.mark.parametrize(
    ("given", "options", "problem"),
    [
        ({}, {}, "how long the whole search may take"),
        ({"time": 60}, {"trial_time": "30s"}, "too short for 4 trials"),
        ({"time": 60}, {"jobs": "9999"}, "a core of its own"),
        ({"time": 60}, {"out": "."}, "is not empty"),
        ({"time": 60, "algo": "ppo"}, {"space": ["n_step=[1,3]"]}, "PPO has no use for n_step"),
    ],
)
def test_bad_usage_is_refused_before_anything_starts(given, options, problem):
    Path("notes.txt").touch()
    with pytest.raises(outpace.UsageError, match=problem):
        tune({"env": "CartPole-v1"} | given, **options)
    assert os.listdir() == ["notes.txt"]


@pytest.mark.integration
def test_a_game_that_turns_out_to_be_zero_sum_is_refused():
    with pytest.raises(outpace.UsageError, match="says nothing about self-play"):
        tune({"env": Nim, "time": 600})


@pytest.mark.integration
@pytest.mark.usefixtures("trials_take_100_seconds")
def test_a_bad_learning_rate_is_replaced_and_the_study_trains_and_opens_in_watch():
    given = {"env": QUIZ, "plan": "inline", "seed": 0, "learning_rate": 1e-7, "steps": 12_000}
    given |= {"time": 1000, "until_return": 0.95}
    with pytest.MonkeyPatch.context() as patch:
        # Only `steps` ends a trial, so the machine's speed does not decide which ones fall short.
        patch.setattr("outpace.tools.tune.schedule.Schedule.time_limit", 150.0)
        report = tune(given, ["learning_rate=[1e-7,1e-3]"])
    assert report.verdict == "better"
    assert {run["is_whole"] for run in report.winner["confirmation"]} == {True}
    assert {run["is_whole"] for run in report.first["confirmation"]} == {False}
    assert len({trial["seed"] for trial in report.trials}) == len(report.trials)
    assert yaml.safe_load(Path("study/config.yaml").read_text())["learning_rate"] == 1e-3
    assert outpace.train(config="study/config.yaml", quiet=True).stopped_by == "return"
    with pytest.raises(outpace.UsageError, match="holds a study, not a run"):
        outpace.resume("study")
    with running(command("watch", "study", "--port=0"), stdout=subprocess.PIPE) as server:
        url = server.stdout.readline().split()[-1].rstrip("/")
        listed = urllib.request.urlopen(f"{url}/runs").read().decode()
    assert "000-first" in listed
    assert f"confirmation-of-{report.winner['number']:03}" in listed


@pytest.mark.integration
@pytest.mark.usefixtures("trials_take_100_seconds")
def test_a_study_continues_after_an_exception_a_crash_a_pruned_trial_and_a_move(monkeypatch):
    Path("own.py").write_text(
        "import glob, os\n"
        "def act(update):\n"
        "    trial = len(glob.glob('*/trials/*'))\n"
        "    assert trial != 2, 'unlucky'\n"
        "    if trial == 3:\n"
        "        os.abort()\n"
        "    if trial == 4 and os.path.exists('study'):\n"
        "        os.rename('study', 'moved')\n"
        "    if trial != 5:\n"
        "        update.stop()\n"
    )
    monkeypatch.setattr(Search, "_should_prune", lambda _, trial, __: trial.number == 4)
    monkeypatch.setattr("outpace.tools.tune.schedule._LARGE_SHARE", 0)
    monkeypatch.setattr("outpace.tools.tune.schedule._SMALL_SHARE", 0)
    given = {"env": QUIZ, "plan": "inline", "callback": "own.py:act", "time": 600}
    report = tune(given, ["gamma=0.5..0.9"], trial_time="99s")
    _, raised, crashed, moved, pruned, last = report.trials
    assert "unlucky" in raised["error"]
    assert "SIGABRT" in crashed["error"]
    assert [t["stopped_by"] for t in (moved, pruned, last)] == ["callback", PRUNED, "callback"]
    assert (report.path, os.path.exists("study")) == (Path("moved").absolute(), False)
    assert all(Path("moved", t["run"], "summary.json").exists() for t in (moved, pruned, last))
    assert "time" not in yaml.safe_load(Path("moved/config.yaml").read_text())


@pytest.mark.integration
def test_a_trial_that_misses_the_target_is_stopped_at_its_time_limit(trials_take_100_seconds):
    given = {"env": QUIZ, "plan": "inline", "time": 100, "until_return": 2, "steps": 10**9}
    report = tune(given, trial_time="0.2s")
    assert (report.first["stopped_by"], report.winner) == (PRUNED, None)
    assert "No trial reached a return of 2" in str(report)


@contextmanager
def running(words, **options):
    with subprocess.Popen(words, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def trial_count():
    return len(list(Path("study/trials").glob("*")))


@pytest.mark.integration
def test_a_study_survives_kill_9_and_runs_trials_on_cores_of_their_own():
    Path("own.py").write_text(
        "import os\n"
        "def note(update):\n"
        "    with open(f'cpus-{os.getpid()}', 'a') as file:\n"
        "        print(*os.sched_getaffinity(0), file=file)\n"
    )
    words = "tune", f"{SIMS}:Sim", "--time=1h", "--out=study", "--steps=200", "--plan=inline"
    words += "--jobs=2", "--set=callback=own.py:note", "--json"

    def pinned():
        lines = [path.read_text().splitlines()[-1:] for path in Path().glob("cpus-*")]
        cpus = [set(line.split()) for last in lines for line in last]
        return len(cpus) == 2 and not cpus[0] & cpus[1]

    with running(command(*words)) as tuner:
        wait_for(lambda: trial_count() > 4 and pinned())
        assert "Another process" in cli(*words).stderr
        tuner.send_signal(signal.SIGKILL)
    wait_for(lambda: not living({event["pid"] for event in events("log", "made")}))
    before = trial_count()
    refused = cli(*words, "--algo=impala")
    assert (refused.returncode, "algo=None, not 'impala'" in refused.stderr) == (2, True)
    with running(command(*words), stdout=subprocess.PIPE) as tuner:
        wait_for(lambda: trial_count() > before)
        tuner.send_signal(signal.SIGINT)
        study = json.loads(tuner.communicate()[0])
    trials = study["trials"]
    assert sum(trial["stopped_by"] == "steps" for trial in trials) >= before - 2
    assert [trial["role"] for trial in trials].count("first") == 1
    assert [trial["number"] for trial in trials] == list(range(len(trials)))
    assert (study["stopped_by"], study["settings"]) == ("signal", {})


@pytest.mark.integration
def test_a_study_in_which_every_trial_fails_ends_with_the_cause():
    given = {"env": f"{ENVS}:Endless", "plan": "inline", "time": 3600, "steps": 64}
    with pytest.raises(outpace.OutpaceError, match=r"All 6 trials failed.*No episode ended"):
        tune(given)
