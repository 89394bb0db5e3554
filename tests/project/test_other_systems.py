"""What Windows does differently, imitated here. `.ci/windows` runs the real Windows builds."""

import json
import os
import stat
import sys
import time
from pathlib import Path

import pytest

from envs import Anything
from helpers import cli, latest, open_pool
from outpace.processes.shared_memory import SharedFile
from outpace_worker.checks import timing

TICK = 1 / 64


class Sleepy(Anything):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def test_a_file_that_is_held_open_for_a_moment_does_not_end_the_run(train, monkeypatch):
    replace, attempts = Path.replace, []

    def refuse_at_first(source, target):
        attempts.append(target)
        if attempts.count(target) < 3:
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_at_first)
    run = train(Anything, steps=512)
    assert latest(run).steps == json.loads((run.path / "summary.json").read_text())["steps"] == 512
    assert {"summary.json", "step-000000000512"} <= {Path(path).name for path in attempts}


def test_an_old_checkpoint_that_is_held_open_is_deleted_later(train, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    settings = {"out": "run", "keep_checkpoints": 1, "checkpoint_every": 256}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", refuse)
        train(Anything, steps=1024, **settings)
    assert len(list(Path("run/checkpoints").glob("step-*"))) > 1
    train(Anything, steps=2048, resume=True, **settings)
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-000000002048"]


@pytest.mark.parametrize(("env", "waits"), [(Anything, False), (Sleepy, True)])
@pytest.mark.parametrize("phase", [0.0, 0.3, 0.7])
def test_a_coarse_cpu_clock_still_tells_waiting_from_computing(env, waits, phase, monkeypatch):
    # The machine may be busy, so for an env that computes, all the time counts as CPU time.
    clock = time.process_time if waits else time.perf_counter
    monkeypatch.setattr(timing, "process_time", lambda: (clock() / TICK + phase) // 1 * TICK)
    monkeypatch.setattr(timing, "times_blocked", lambda: None)
    monkeypatch.setattr(timing, "CPU_TICK", TICK)
    timer = timing.StepTimer(open_pool(env)._envs, None, lambda _: None)
    timer.run(0.0, 2, 2)
    assert timer.timings()["waits"] == waits


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="every venv there has a launcher")
def test_a_launcher_in_front_of_python_is_not_taken_for_a_simulator():
    launcher = Path("python").absolute()
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(launcher.stat().st_mode | stat.S_IXUSR)
    Path("server.py").write_text(
        "import time, gymnasium\n"
        "class Client(gymnasium.Wrapper):\n"
        "    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))\n"
        "    def step(self, action): time.sleep(0.002); return super().step(action)\n"
    )
    done = cli("train", "server.py:Client", f"--python={launcher}", "--algo=ppo", "--steps=64")
    assert "may be one shared server: one instance" in done.stderr


@pytest.mark.parametrize("is_named", [False, True])
def test_weights_that_were_written_over_are_not_read(is_named):
    memory = SharedFile(is_named)
    old, new = memory.post(b"old weights"), memory.post(b"new" * 5000)
    assert (old.read(), new.read()) == (None, b"new" * 5000)
    assert memory.post(b"short").read() == b"short"
    memory.close()
    assert not (is_named and Path(memory.handle).exists())
