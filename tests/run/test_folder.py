"""A run's folder can be moved, and Outpace overwrites only what it wrote."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import av
import pytest
from PIL import Image

import outpace
from envs import Counter
from helpers import cli, latest, metrics
from outpace import OutpaceError, UsageError
from outpace.run import checkpoints, journal

SMALL = {"envs": 2, "rollout_steps": 100, "epochs": 1, "minibatch": 50, "hidden": [8]}
SMALL |= {"check_copies": False}


def steps_of(run):
    return [int(row["steps"]) for row in metrics(run)]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def at(steps, work):
    return lambda update: update.steps == steps and work()


def with_info(info):
    class Informative(Counter):
        def step(self, action):
            return *super().step(action)[:4], info()

    return Informative


@pytest.mark.parametrize("algo", ["ppo", "rainbow"])
def test_a_run_that_is_moved_while_it_trains_is_saved_completely_in_its_new_place(train, algo):
    def move():
        os.renames("old/run", "new/name")
        os.makedirs("old/run")  # Another run takes the name.

    env = with_info(lambda: {"late": 1} if os.path.exists("new") else {})
    settings = SMALL if algo == "ppo" else {"envs": 2, "rollout_steps": 100, "hidden": [8]}
    run = train(env, algo=algo, steps=500, out="old/run", callback=at(200, move), **settings)
    assert (run.path, os.listdir("old/run")) == (Path("new/name").absolute(), [])
    assert (latest(run).steps, metrics(run)[-1]["info/late"]) == (500, "1")
    outpace.resume("new/name", steps=600, env=env, callback=at(0, None), quiet=True)
    assert steps_of(run) == [100, 200, 300, 400, 500, 600]


def test_a_move_in_the_middle_of_a_checkpoint_does_not_end_the_run(train, monkeypatch):
    def move_then_write(path, data, write=checkpoints.write_durably):
        if os.path.exists("run"):
            os.rename("run", "moved")
        write(path, data)

    monkeypatch.setattr(checkpoints, "write_durably", move_then_write)
    train(Counter, steps=300, checkpoint_every=100, out="run", **SMALL)
    assert (latest("moved").steps, os.path.exists("run")) == (300, False)


def test_a_run_that_is_moved_to_another_disk_stops_and_is_not_split(train):
    def move():
        shutil.copytree("run", "far")
        shutil.rmtree("run")

    with pytest.raises(OutpaceError, match="deleted, or moved to another disk"):
        train(Counter, steps=900, checkpoint_every=100, out="run", callback=at(300, move), **SMALL)
    assert not os.path.exists("run")
    outpace.resume("far", steps=400, callback=at(0, None), quiet=True)
    assert steps_of("far") == [100, 200, 300, 400]


def test_a_run_with_rows_and_no_checkpoint_says_that_it_starts_again_and_keeps_them(train, capsys):
    run = train(Counter, steps=300, **SMALL)
    rows = (run.path / "metrics.csv").read_bytes()
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint yet"):
        outpace.load(run)
    outpace.resume(run, steps=100, quiet=True)
    assert "no checkpoint, so training starts again" in capsys.readouterr().err
    assert (run.path / "metrics.dropped.csv").read_bytes() == rows
    assert steps_of(run) == [100]


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_folder_with_the_users_own_config_is_no_run(train, is_a_copy):
    os.mkdir("mine")
    Path("mine/config.yaml").write_text("# Mine.\nenv: CartPole-v1\nalgo: ppo\nsteps: 100\n")
    if is_a_copy:
        shutil.copy(train("CartPole-v1", steps=100).path / "config.yaml", "mine")
    Path("mine/metrics.csv").write_text("steps,loss\n5,0.1\n")
    Path("mine/journal.jsonl").write_text('{"event": "sitting"}\n')
    before = contents("mine")
    for resume in (False, True):
        with pytest.raises(UsageError, match="holds no run"):
            train("CartPole-v1", steps=100, out="mine", resume=resume)
    with pytest.raises(UsageError, match="not a run folder"):
        outpace.resume("mine")
    assert contents("mine") == before


def test_a_folder_with_the_users_own_database_is_no_study():
    os.mkdir("mine")
    with closing(sqlite3.connect("mine/study.db")) as database:
        database.execute("create table notes (text)")
    before = contents("mine")
    done = cli("tune", "CartPole-v1", "--time=1m", "--out=mine")
    assert (done.returncode, "holds no study" in done.stderr) == (2, True), done.stderr
    assert contents("mine") == before


@pytest.mark.parametrize("name", ["a.onnx", "a.mp4", "a.gif", "a.html"])
def test_an_output_replaces_an_earlier_one_but_no_other_file(train, name):
    def write():
        if name == "a.html":
            return outpace.doctor(Counter, html=name, plan="inline", envs=1)
        if name == "a.onnx":
            return outpace.export(run, name)
        return outpace.evaluate(run, episodes=1, max_steps=3, video=name)

    run = train("CartPole-v1", steps=100, **SMALL)
    Path(name).write_text("The user's.")
    with pytest.raises(UsageError, match=r"is not a file that --\w+ wrote"):
        write()
    assert Path(name).read_text() == "The user's."
    Path(name).write_text("")  # As a temporary file is.
    write()
    write()
    if name == "a.mp4":
        with av.open(name) as video:
            assert len(list(video.decode(video=0))) >= 3
    if name == "a.gif":
        with Image.open(name) as video:
            assert video.n_frames >= 3


def test_a_profile_replaces_its_earlier_reports_but_no_other_file():
    options = ["--html=a.html", "--json=a.json", "--trace=trace.json"]
    script = "--", sys.executable, "-c", "pass"
    for option in options:
        (path := Path(option.split("=")[1])).write_text("{}")
        assert cli("profile", option, *script).returncode == 2
        assert path.read_text() == "{}"
        path.unlink()
    for _ in range(2):
        assert cli("profile", *options, *script).stderr.count("Wrote ") == 3


def test_the_journal_has_each_changed_setting_with_its_step(train):
    run = train("Pendulum-v1", steps=100, env_arg={"g": 9.0}, **SMALL)
    outpace.resume(run, steps=200, env_arg={"g": 3.0}, quiet=True)
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("gamma: 0.995", "gamma: 0.5"))
    outpace.resume(run, steps=300, quiet=True)
    entries = journal.read(run.path / "journal.jsonl")
    assert [(entry["steps"], entry["changes"]) for entry in entries] == [
        (0, {}),
        (100, {"steps": {"from": 100, "to": 200}, "env_args.g": {"from": 9, "to": 3}}),
        (200, {"steps": {"from": 200, "to": 300}, "gamma": {"from": 0.995, "to": 0.5}}),
    ]


@pytest.mark.parametrize(("text", "problem"), [("", "is empty"), ("steps: 9", "has no env")])
def test_a_config_that_lost_its_settings_is_named_and_the_journal_has_them(train, text, problem):
    run = train(Counter, steps=100, **SMALL)
    (run.path / "config.yaml").write_text(text)
    for use in (outpace.resume, outpace.evaluate, lambda _: train(Counter, out=run, resume=True)):
        with pytest.raises(UsageError, match=f"config.yaml {problem}.*journal.jsonl"):
            use(run)
    (run.path / "config.yaml").write_text(journal.read(run.path / "journal.jsonl")[-1]["config"])
    assert outpace.resume(run, steps=200, quiet=True).steps == 200


@pytest.mark.parametrize("plan", ["inline", "central"])
def test_an_env_error_in_another_folder_names_the_folder_of_training(train, plan, monkeypatch):
    home = Path.cwd()
    Path("level.txt").touch()
    Path("levels.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    open('level.txt').close()\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    run = train("levels.py:make", steps=100, plan=plan, **SMALL)
    monkeypatch.chdir(run.path)
    for use in (outpace.evaluate, lambda run: outpace.resume(run, steps=200)):
        with pytest.raises(OutpaceError, match=f"level.txt.*trained in {home}\\. "):
            use(run)
