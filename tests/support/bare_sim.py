"""A simulator for an interpreter that has NumPy and nothing else."""

import importlib.util
import sys
from types import SimpleNamespace

import numpy as np


class Old:
    """Pays for naming the brighter half of a picture, with the old API and home-made spaces."""

    def __init__(self, pay=1.0, crash_at=None):
        picture = SimpleNamespace(shape=(32, 32, 3), dtype=np.uint8, low=0, high=255)
        hint = SimpleNamespace(low=np.zeros(2), high=np.ones(2))
        self.observation_space = SimpleNamespace(spaces={"picture": picture, "hint": hint})
        self.action_space = SimpleNamespace(n=2)
        self.pay, self.crash_at, self.steps = pay, crash_at, 0

    def reset(self):
        self.bit = np.random.randint(2)
        picture = np.zeros((32, 32, 3), np.uint8)
        picture[16 * self.bit :][:16] = 255
        return {"picture": picture, "hint": np.eye(2)[self.bit]}

    def step(self, action):
        self.steps += 1
        if self.steps == self.crash_at:
            raise ValueError("out of petrol")
        right = action == self.bit
        info = {"success": right, "python": 100 * sys.version_info[0] + sys.version_info[1]}
        return self.reset(), self.pay * right, True, info

    def render(self, mode="human"):
        assert mode == "rgb_array"
        return np.full((8, 8, 3), 200 * self.bit, np.uint8)

    def twice(self, array):
        return {"array": 2 * array, "scalar": np.float32(array.sum())}

    def finds(self, module):
        return importlib.util.find_spec(module) is not None
