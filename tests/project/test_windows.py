"""The README's commands on Windows, with workers and crashes. `.ci/windows` runs it in Wine."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

import outpace
from helpers import command, latest, living, wait_for
from outpace.utils import signals

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
]

MY_ENV = """
import os, gymnasium

class MyEnv(gymnasium.Wrapper):
    def __init__(self, crash_at=0, render_mode=None):
        super().__init__(gymnasium.make("CartPole-v1", render_mode=render_mode))
        self.steps, self.crash_at = 0, crash_at

    def step(self, action):
        self.steps += 1
        if self.steps == self.crash_at and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os._exit(3)
        return super().step(action)
"""


@pytest.fixture(autouse=True)
def _with_an_env_and_no_files_left(monkeypatch):
    Path("my_env.py").write_text(MY_ENV)
    os.mkdir("temporary")
    for name in ("TMPDIR", "TEMP", "TMP"):
        monkeypatch.setenv(name, os.path.abspath("temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    wait_for(lambda: not list(Path("temporary").glob("outpace-*")), 30)


def run(line):
    """As a user would: the script that pip installed, which starts the venv's launcher."""
    script = Path(sys.executable).with_name("outpace.exe")
    # Not pipes: under Wine, reading them can hang after `eval --video`, which starts a desktop.
    with open("out.txt", "w") as out, open("errors.txt", "w") as errors:
        status = subprocess.call([script, *line.split()], stdout=out, stderr=errors, timeout=600)
    assert status == 0, Path("errors.txt").read_text(errors="replace")
    text = Path("out.txt").read_text(errors="replace")
    return json.loads(text) if "--json" in line.split() else text


def test_the_planner_sees_a_quick_env_as_quick_and_it_learns():
    result = run("train CartPole-v1 --until-return 475 --seed 0 --json")
    assert result["mean_return"] >= 475
    assert not re.search("waiting|server|simulator", " ".join(result["plan"]["reasons"]))


def test_the_readmes_commands_work():
    assert "steps/s" in run("doctor my_env.py:MyEnv --algo ppo")
    first = run("train my_env.py:MyEnv --time 2s --out runs/mine --set backend=torch --json")
    assert run("resume runs/mine --time 1s --json")["steps"] > first["steps"]
    run("compare runs/mine --plot curves.pdf")
    run("eval runs/mine --video agent.mp4 --episodes 1")
    run("export runs/mine --out policy.onnx")
    assert all(Path(name).stat().st_size for name in ("curves.pdf", "agent.mp4", "policy.onnx"))
    assert "learning_rate" in run("settings")


def test_a_script_is_profiled():
    Path("train.py").write_text(
        "from my_env import MyEnv\nenv = MyEnv()\nfor _ in range(500):\n"
        "    env.reset()\n    env.step(0)\n"
    )
    run(f"profile --json=report.json -- {sys.executable} train.py")
    assert json.loads(Path("report.json").read_text())["steps"] == 500


@pytest.mark.parametrize("plan", ["inline", "central", "actors"])
def test_a_crash_is_survived(plan):
    options = "--envs 2 --env-arg crash_at=700 --set check_copies=false --json"
    result = run(f"train my_env.py:MyEnv --steps 4k --plan {plan} {options}")
    assert (result["stopped_by"], result["restarts"]) == ("steps", 1)


def test_a_run_is_watched_killed_and_resumed():
    options = "--plan=actors", "--envs=2", "--time=10m", "--set=checkpoint_every=2000"
    trainer = psutil.Popen(command("train", "my_env.py:MyEnv", "--out=run", *options))
    wait_for(lambda: list(Path("run").glob("checkpoints/step-*[0-9]")), 120)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server = psutil.Popen(command("watch", "run", "--port=0"), **pipes)
    try:
        address = next(line.split()[-1] for line in server.stdout if "Watch at" in line)
        with build_opener(ProxyHandler({})).open(f"{address}runs") as answer:
            assert json.load(answer)["runs"][0]["state"] == "training"
    finally:
        started = [child.pid for each in (trainer, server) for child in each.children(True)]
        server.kill()
        trainer.kill()
    wait_for(lambda: not living(started), 60)
    steps = latest("run").steps + 1000
    assert run(f"resume run --steps {steps} --json")["steps"] >= steps


def test_a_checkpoint_that_is_open_elsewhere_does_not_end_the_run(train):
    held = []

    def hold(update):
        held.extend(path.open("rb") for path in update.folder.glob("checkpoints/*/*.json"))
        if update.steps >= 1536:
            for file in held:
                file.close()

    result = train(
        "CartPole-v1", steps=2048, callback=hold, checkpoint_every=256, keep_checkpoints=1
    )
    assert held
    assert latest(result).steps == 2048


def test_closing_the_console_saves_the_run_before_windows_ends_it(train):
    saved = []

    def close_the_console():
        signals._console_handlers[-1](2)  # As Windows calls it, with CTRL_CLOSE_EVENT.
        saved.append(json.loads(Path("run/summary.json").read_text())["stopped_by"])

    closing = threading.Thread(target=close_the_console)
    with pytest.raises(KeyboardInterrupt):
        train(
            "CartPole-v1", time="5m", out="run", callback=lambda _: closing.ident or closing.start()
        )
    closing.join()
    assert saved == ["signal"]
    assert outpace.load("run")
