"""Envs for the vector tests. They are apart so that a worker need not import PyTorch."""

import os
import signal
import time
from copy import deepcopy
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from sims import Sim


class InfoEnv(gymnasium.Env):
    """An env with nested infos, which record the action and options that it was given."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy((observation_space, action_space))
        self.gain = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {"options": repr(options)}

    def step(self, action):
        draw = self.np_random.random()
        info = {"action": repr(action), "nested": {"draw": np.full(2, draw)}} if draw < 0.7 else {}
        return (
            self.observation_space.sample(),
            draw * self.gain,
            draw < 0.1,
            0.05 < draw < 0.2,
            info,
        )

    def render(self):
        return np.full((4, 4, 3), self.gain, np.uint8)

    def add(self, a, b=0):
        return self.gain + a + b


class Uneven(gymnasium.Env):
    observation_space = Box(0, 1, (3,))
    action_space = Discrete(2)

    def __init__(self, index):
        self.length = (2, 4)[index]

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(self.length, np.float32), 0.0, False, False, {}


class Interrupter(Sim):
    """Sends Ctrl-C to the trainer in its first step, and ends that step only when told to."""

    def step(self, action):
        if not self.steps:
            os.kill(int(Path("trainer").read_text()), signal.SIGINT)
            while not Path("continue").exists():
                time.sleep(0.01)
        return super().step(action)
