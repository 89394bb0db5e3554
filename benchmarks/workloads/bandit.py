"""`bandit`: 1,000 bounded actions, one-step episodes, and an observation that never changes."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

ACTIONS = 1000


class Bandit(gymnasium.Env):
    """The reward is the sum of the actions."""

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        self.observation_space = Box(0.0, 1.0, (100,))
        self.action_space = Box(low, high, (ACTIONS,))
        self.observation = np.ones(100, np.float32)

    def reward(self, action: np.ndarray) -> float:
        return float(action.sum())

    def share_of_best(self, action: np.ndarray) -> float:
        """Return 0 for the worst action and 1 for the best."""
        worst, best = self.reward(self.action_space.low), self.reward(self.action_space.high)
        return (self.reward(action) - worst) / (best - worst)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation.copy(), {}

    def step(self, action):
        return self.observation.copy(), self.reward(action), True, False, {}


class InteriorBandit(Bandit):
    """Each action has a best value inside the bounds, so pushing outwards does not help."""

    def __init__(self, layout: int = 0) -> None:
        super().__init__()
        self.best = np.random.default_rng(layout).uniform(0.1, 0.9, ACTIONS)

    def reward(self, action: np.ndarray) -> float:
        return -float(np.square(action - self.best).sum())

    def share_of_best(self, action: np.ndarray) -> float:
        """Return 0 for the midpoint of the bounds and 1 for the best action."""
        return 1 - self.reward(action) / self.reward(np.full(ACTIONS, 0.5))
