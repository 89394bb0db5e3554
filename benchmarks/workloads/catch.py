"""Catch a falling dot of 2x2 pixels, which averaging the image would blur away."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

_SIDE, _DOT, _PADDLE, _SPEED = 84, 2, 12, 4


class Catch(gymnasium.Env):
    """A catch gives 1 and a miss -1. Random play averages about -0.7."""

    def __init__(self) -> None:
        self.observation_space = Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self.action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.y = int(self.np_random.integers(_SIDE - _DOT)), 0
        self.paddle = (_SIDE - _PADDLE) // 2
        return self._image(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + _SPEED * (int(action) - 1), 0), _SIDE - _PADDLE)
        self.y += _SPEED
        has_landed = self.y >= _SIDE - _SPEED
        reward = 1.0 if -_DOT < self.x - self.paddle < _PADDLE else -1.0
        return self._image(), reward * has_landed, has_landed, False, {}

    def _image(self) -> np.ndarray:
        image = np.full((_SIDE, _SIDE, 3), 40, np.uint8)
        image[self.y : self.y + _DOT, self.x : self.x + _DOT] = 255
        image[-_DOT:, self.paddle : self.paddle + _PADDLE] = 200
        return image
