"""An env that no greedy policy can solve. The command line loads it from this file."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

ALIKE = np.ones(1, np.float32)


class Aliased(gymnasium.Env):
    """A corridor of three cells that look alike. The middle one swaps left and right."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = self.steps = 0
        return ALIKE, {}

    def step(self, action):
        goes_right = (np.ravel(action)[0] > 0) != (self.cell == 1)
        self.cell, self.steps = max(0, self.cell + (1 if goes_right else -1)), self.steps + 1
        return ALIKE, -1.0, self.cell == 3, self.steps == 200, {}
