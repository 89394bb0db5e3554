"""Training on Ray across a link with delay, loss and partitions."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import numbered_envs
from helpers import latest, living, metrics, wait_for
from sims import SLEEPER

pytestmark = pytest.mark.integration
network = pytest.importorskip("benchmarks.network", reason="It needs Linux.")

LENGTH = 12
TASK = f"""
import subprocess
from numbered_envs import Numbered

class Task(Numbered):
    def __init__(self, index=0):
        super().__init__(index, {LENGTH}, delay=0.005)
        self.simulator = subprocess.Popen({SLEEPER}, start_new_session=True)
"""
# The command, but it notes each step that the learner is given.
TRAINER = """
import json, runpy
from outpace.collect.actor_pool import ActorPool

def collect(*args, collect=ActorPool.collect):
    rollout = collect(*args)
    rows, seen = rollout.steps(), rollout.observations.vector
    columns = (
        rollout["trajectory"][rows], seen[rows], rollout.actions[rows, 0], rollout["reward"][rows],
        seen[rollout["successor"][rows]],
    )
    with open("rollouts", "a") as file:
        print(json.dumps(list(zip(*(column.tolist() for column in columns)))), file=file)
    return rollout

ActorPool.collect = collect
runpy.run_module("outpace", run_name="__main__")
"""
# By default the head and a node take about a minute to give up on each other.
SOONER = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "20",
}


def rollouts():
    lines = Path("rollouts").read_text().splitlines(True) if Path("rollouts").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def count_instances(steps):
    return len({step[0] for step in steps})


def simulators(link, node):
    found = []
    for pid in link.pids(node):
        with contextlib.suppress(psutil.Error):
            found += [pid] * (psutil.Process(pid).cmdline() == SLEEPER)
    return found


def restarts_of(steps):
    """Check one instance's steps, and count how often it began again."""
    restarts, expected = -1, None
    for copy, (t, index, episode), action, reward, after in steps:
        assert (index, reward, after) == (copy, t + action / 2, [t + 1, copy, episode])
        if (t, episode) != expected:
            assert (t, episode) == (0, 1), f"Instance {copy} should be at {expected}."
            restarts += 1
        expected = (t + 1, episode) if t + 1 < LENGTH else (0, (episode + 1) % 256)
    return restarts


def test_no_step_is_lost_in_a_short_partition_and_a_long_one_costs_one_restart(monkeypatch):
    if not network.can_make_namespaces():
        pytest.skip("It needs root, `ip` and network namespaces.")
    monkeypatch.setenv("PYTHONPATH", str(Path(numbered_envs.__file__).parent), prepend=":")
    Path("task.py").write_text(TASK)
    Path("trainer.py").write_text(TRAINER)
    errors = Path("errors")

    def await_(condition):
        def check():
            assert trainer.poll() is None, errors.read_text()
            time.sleep(0.1)
            return condition()

        wait_for(check)

    def await_rollouts(count, instances):
        """Until so many more rollouts have steps of exactly so many instances."""
        before = len(rollouts())
        await_(lambda: list(map(count_instances, rollouts()[before:])).count(instances) >= count)

    with network.Network(delay=0.02, loss=0.01, **SOONER) as link, errors.open("w") as file:
        link.start_ray(network.HEAD, cpus=1)
        link.start_ray(network.WORKER, cpus=1)
        words = "train task.py:Task --envs=4 --set=rollout_steps=256 --steps=1B --out=run --json"
        command = [sys.executable, "trainer.py", *words.split(), f"--ray={link.address}"]
        trainer = link.popen(network.HEAD, command, stdout=subprocess.PIPE, stderr=file)
        await_rollouts(3, instances=4)
        cut_off = simulators(link, network.WORKER)
        assert len(cut_off) == 2

        link.cut()
        await_rollouts(3, instances=2)
        link.heal()
        await_rollouts(3, instances=4)
        assert living(cut_off) == cut_off, errors.read_text()

        link.cut()
        await_(lambda: "its actor was lost" in errors.read_text())
        await_rollouts(3, instances=2)
        await_(lambda: not living(cut_off))
        link.heal()
        link.start_ray(network.WORKER, cpus=1)  # Ray does not take back a node that it gave up on.
        await_rollouts(3, instances=4)

        trainer.send_signal(signal.SIGINT)
        run = json.loads(trainer.communicate(timeout=60)[0])
        assert trainer.returncode == 130, errors.read_text()
        wait_for(lambda: not simulators(link, network.HEAD) + simulators(link, network.WORKER))

    steps = [step for rollout in rollouts() for step in rollout]
    restarts = [restarts_of(step for step in steps if step[0] == copy) for copy in range(4)]
    assert (sorted(restarts), run["restarts"]) == ([0, 0, 1, 1], 1)
    checkpoint = latest("run")
    assert run["steps"] == checkpoint.steps == int(metrics("run")[-1]["steps"]) == len(steps)
    episodes = sum(after[0] == LENGTH for *_, after in steps)
    assert run["episodes"] == checkpoint.progress.episodes == episodes
    assert all(np.isfinite(weights).all() for weights in checkpoint.snapshot.weights.values())
