"""Run one side on one task, and stop it at the goal or the time limit."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
from gymnasium.envs.classic_control import cartpole

from benchmarks.peers.environments import python_of
from benchmarks.peers.side import TrialSetup
from benchmarks.peers.stopwatch import StepLog
from benchmarks.peers.tasks import Task

_ROOT = Path(__file__).parents[2]
_QUIET = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "offline", "JAX_PLATFORMS": "cpu"}
_GRACE_SECONDS = 120  # Allowed for start-up and for the first two updates.
_CURVE_POINTS = 40


class SideFailed(Exception):
    """A side crashed or stalled. The message is the end of its output."""


def trial(side: str, row: str, seed: int, **changes) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        setup = TrialSetup(side, row, seed, changes, folder, cartpole.__file__)
        launched = time.monotonic()
        with _running(setup) as process:
            log = _wait(process, setup, launched)
    return _measure(log, setup.task) | {"start-up": float(log.began - launched)}


@contextlib.contextmanager
def _running(setup: TrialSetup):
    python = sys.executable if setup.side == "outpace" else python_of(setup.side)
    module = "with_sb3" if setup.side == "sbx" else f"with_{setup.side}"
    module = module if setup.task.epochs else "stepping"
    command = [python, "-m", f"benchmarks.peers.{module}", json.dumps(asdict(setup))]
    # Each trial gets an empty planner cache, and a killed side's temporary files are deleted.
    own = {"PYTHONPATH": str(_ROOT), "OUTPACE_CACHE": setup.folder, "TMPDIR": setup.folder}
    with open(Path(setup.folder, "output"), "wb") as output:
        process = psutil.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, cwd=setup.folder,
            env=os.environ | _QUIET | own,
        )  # fmt: skip
    try:
        yield process
    finally:
        tree = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _wait(process: psutil.Popen, setup: TrialSetup, launched: float) -> StepLog:
    task = setup.task
    while True:
        time.sleep(0.5)
        has_ended, log, now = process.poll() is not None, StepLog(setup.folder), time.monotonic()
        if task.goal is not None and log.first_at(task.goal) is not None:
            return log
        is_complete = task.goal is not None or log.whole_cycles(task.rollout_steps)
        if now - log.began > task.seconds and is_complete:
            return log
        if has_ended or now - launched > task.seconds + _GRACE_SECONDS:
            lines = Path(setup.folder, "output").read_text(errors="replace").splitlines()
            raise SideFailed("\n".join(lines[-12:]) if has_ended else "The side stalled.")


def _measure(log: StepLog, task: Task) -> dict:
    reached = None if task.goal is None else log.first_at(task.goal)
    if task.goal is None:
        steps, seconds = log.whole_cycles(task.rollout_steps)
    elif reached is None:
        steps, seconds = np.interp(task.seconds, log.seconds, log.steps), task.seconds
    else:
        steps, seconds = log.steps[reached], log.seconds[reached]
    ends, means = log.mean_returns()
    shown = ends <= reached if reached is not None else np.full(len(ends), True)
    times, means = log.seconds[ends[shown]], means[shown]
    points = np.unique(np.linspace(0, len(times) - 1, min(len(times), _CURVE_POINTS)).astype(int))
    return {
        "steps": int(steps),
        "seconds": float(seconds),
        "reached": reached is not None,
        "return": float(means[-1]) if len(means) else None,
        "curve": " ".join(f"{times[i]:.3g},{means[i]:.4g}" for i in points),
    }
