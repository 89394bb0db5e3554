"""`outpace check` passes a correct env, and names each fault of a broken one."""

import json
from pathlib import Path

import pytest

from helpers import cli

pytestmark = pytest.mark.integration

MANY_FAULTS = """
import os, subprocess, sys
import gymnasium, numpy as np

class ManyFaults(gymnasium.Env):
    render_mode = "rgb_array"
    observation_space = gymnasium.spaces.Box(0, 1, (4,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"])
        self.is_closed = False

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(4), {}

    def step(self, action):
        self.steps += 1
        return np.full(4, -1e9), os.urandom(1)[0], self.steps == 10, False, {}

    def render(self):
        return np.zeros((3, 8, 8))

    def close(self):
        assert not self.is_closed
        self.is_closed = True
"""


def test_a_correct_env_passes():
    done = cli("check", "CartPole-v1")
    assert (done.returncode, done.stdout.count("passed")) == (0, 8), done.stdout


def test_each_fault_fails_its_own_check_and_the_rest_still_run():
    Path("my_env.py").write_text(MANY_FAULTS)
    done = cli("check", "my_env.py:ManyFaults", "--json")
    checks = json.loads(done.stdout)["checks"]
    failed = {check["check"]: check["reason"] for check in checks if check["outcome"] == "failed"}
    assert (done.returncode, list(failed)) == (
        1,
        [
            "returns what its spaces say",
            "repeats itself with a seed",
            "draws a picture",
            "ends the processes that it started",
            "can be closed twice",
        ],
    )
    assert "outside its declared bounds" in failed["returns what its spaces say"]
