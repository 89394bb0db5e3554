"""`straggler`: a simulator that mostly waits, for uneven times."""

import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Straggler(gymnasium.Env):
    """A step takes 20 ms, or one time in ten 100 ms; a reset 500 ms; an episode about 100 steps.

    The reward is for choosing the sign of the observation's first number.
    """

    def __init__(self) -> None:
        self.observation_space = Box(-1.0, 1.0, (8,))
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(0.5)
        self.steps_left = int(self.np_random.integers(80, 121))
        return self._observe(), {}

    def step(self, action):
        time.sleep(0.1 if self.np_random.random() < 0.1 else 0.02)
        self.steps_left -= 1
        reward = float(action == (self.observation[0] > 0))
        return self._observe(), reward, False, self.steps_left == 0, {}

    def _observe(self) -> np.ndarray:
        self.observation = self.np_random.uniform(-1, 1, 8).astype(np.float32)
        return self.observation
