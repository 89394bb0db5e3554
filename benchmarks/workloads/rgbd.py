"""`rgbd`: a step that costs almost nothing and returns two large images."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

_HEIGHT, _WIDTH, _STEPS = 480, 640, 500


class Rgbd(gymnasium.Env):
    """Returns the same two arrays every time, with one pixel that counts the steps."""

    def __init__(self) -> None:
        rgb, depth = Box(0, 255, (_HEIGHT, _WIDTH, 3), np.uint8), Box(0, 10, (_HEIGHT, _WIDTH, 1))
        self.observation_space = Dict(rgb=rgb, depth=depth, seed=0)
        self.action_space = Discrete(4)
        self.images = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.images["rgb"][0, 0, 0] = 0
        return self.images, {}

    def step(self, action):
        self.steps += 1
        self.images["rgb"][0, 0, 0] = self.steps % 256
        return self.images, float(action == 1), False, self.steps >= _STEPS, {}
