"""`outpace check` passes a sound env, and names what is wrong with one that is not."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box

from envs import Counter
from helpers import cli

pytestmark = pytest.mark.integration


class Careless(Counter):
    render_mode = "rgb_array"

    def __init__(self):
        super().__init__()
        self.observation_space = Box(-99, np.inf, (4,), np.float64)
        self._server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        self._is_closed = False

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation - 1e9, os.urandom(1)[0], *rest

    def render(self):
        return np.zeros((3, 8, 8))

    def close(self):
        assert not self._is_closed
        self._is_closed = True


def test_a_sound_env_passes():
    done = cli("check", "CartPole-v1")
    assert (done.returncode, done.stdout.count("passed")) == (0, 8), done.stdout


def test_each_fault_fails_its_own_check_and_the_rest_still_run():
    done = cli("check", f"{__file__}:Careless", "--json")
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
