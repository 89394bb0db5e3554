"""A small signal on top of a large constant reward, in episodes whose end is not observed."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

LENGTH, BASE, PRIZE = 20, 10_000.0, 10.0


class Balance(gymnasium.Env):
    """Name the sign of the first number. The best return is 200,200, and chance gets 200,100."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        reward = BASE + PRIZE * (action == self._answer)
        self._steps += 1
        return self._observe(), reward, self._steps == LENGTH, False, {}

    def _observe(self):
        self._answer = int(self.np_random.integers(2))
        return np.array([2 * self._answer - 1, self.np_random.normal()], np.float32)
