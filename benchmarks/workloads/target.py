"""`target`: roll a ball to a target without falling off the floor."""

import math

import gymnasium
import numpy as np
from gymnasium.spaces import Box

_EDGE, _REACH, _TICK, _FORCE, _DRAG, _STEPS = 5.0, 1.0, 0.1, 10.0, 0.95, 100


class Target(gymnasium.Env):
    """Observes the target's and the ball's 3D positions, and the ball's 2D velocity.

    Reaching the target gives 1 and ends the episode. Falling off ends it with no reward.
    """

    def __init__(self) -> None:
        self.observation_space = Box(-np.inf, np.inf, (8,))
        self.action_space = Box(-1.0, 1.0, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.z = self.speed_x = self.speed_z = 0.0
        angle, distance = math.tau * self.np_random.random(), 2.5 + 1.5 * self.np_random.random()
        self.target_x, self.target_z = distance * math.cos(angle), distance * math.sin(angle)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        push_x, push_z = action.tolist()
        self.speed_x = _DRAG * self.speed_x + _FORCE * _TICK * push_x
        self.speed_z = _DRAG * self.speed_z + _FORCE * _TICK * push_z
        self.x += _TICK * self.speed_x
        self.z += _TICK * self.speed_z
        self.steps += 1
        reached = math.hypot(self.x - self.target_x, self.z - self.target_z) < _REACH
        ended = reached or abs(self.x) > _EDGE or abs(self.z) > _EDGE
        return self._observe(), float(reached), ended, self.steps >= _STEPS, {}

    def _observe(self) -> np.ndarray:
        target, ball = (self.target_x, 0.5, self.target_z), (self.x, 0.5, self.z)
        return np.array((*target, *ball, self.speed_x, self.speed_z), np.float32)
