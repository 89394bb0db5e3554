"""Run one side on one task, and end it when the stopwatch has seen enough."""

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
from benchmarks.peers.side import Orders
from benchmarks.peers.stopwatch import Laps
from benchmarks.peers.tasks import Task

_ROOT = Path(__file__).parents[2]
_QUIET = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "offline", "JAX_PLATFORMS": "cpu"}
_PATIENCE = 120  # Seconds, for a first step and then for two cycles of equal work.
_CURVE_POINTS = 40


class SideFailed(Exception):
    """Its text is the end of the side's output."""


def trial(side: str, row: str, seed: int, **changes) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        orders = Orders(side, row, seed, changes, folder, cartpole.__file__)
        launched = time.monotonic()
        with _running(orders) as process:
            laps = _watch(process, orders, launched)
    return _measure(laps, orders.task) | {"start-up": float(laps.began - launched)}


@contextlib.contextmanager
def _running(orders: Orders):
    python = sys.executable if orders.side == "outpace" else python_of(orders.side)
    module = "with_sb3" if orders.side == "sbx" else f"with_{orders.side}"
    module = module if orders.task.epochs else "stepping"
    command = [python, "-m", f"benchmarks.peers.{module}", json.dumps(asdict(orders))]
    # The planner remembers nothing between trials, and what a killed side leaves is swept up.
    own = {"PYTHONPATH": str(_ROOT), "OUTPACE_CACHE": orders.folder, "TMPDIR": orders.folder}
    with open(Path(orders.folder, "output"), "wb") as output:
        process = psutil.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, cwd=orders.folder,
            env=os.environ | _QUIET | own,
        )  # fmt: skip
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _watch(process: psutil.Popen, orders: Orders, launched: float) -> Laps:
    task = orders.task
    while True:
        time.sleep(0.5)
        has_ended, laps, now = process.poll() is not None, Laps(orders.folder), time.monotonic()
        if task.goal is not None and laps.first_at(task.goal) is not None:
            return laps
        is_complete = task.goal is not None or laps.whole_cycles(task.rollout_steps)
        if now - laps.began > task.seconds and is_complete:
            return laps
        if has_ended or now - launched > task.seconds + _PATIENCE:
            lines = Path(orders.folder, "output").read_text(errors="replace").splitlines()
            raise SideFailed("\n".join(lines[-12:]) if has_ended else "It stalled.")


def _measure(laps: Laps, task: Task) -> dict:
    reached = None if task.goal is None else laps.first_at(task.goal)
    if task.goal is None:
        steps, seconds = laps.whole_cycles(task.rollout_steps)
    elif reached is None:
        steps, seconds = np.interp(task.seconds, laps.seconds, laps.steps), task.seconds
    else:
        steps, seconds = laps.steps[reached], laps.seconds[reached]
    ends, means = laps.mean_returns()
    shown = ends <= reached if reached is not None else np.full(len(ends), True)
    times, means = laps.seconds[ends[shown]], means[shown]
    points = np.unique(np.linspace(0, len(times) - 1, min(len(times), _CURVE_POINTS)).astype(int))
    return {
        "steps": int(steps),
        "seconds": float(seconds),
        "reached": reached is not None,
        "return": float(means[-1]) if len(means) else None,
        "curve": " ".join(f"{times[i]:.3g},{means[i]:.4g}" for i in points),
    }
