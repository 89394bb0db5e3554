"""Experts, and envs that are hard to learn without one. It needs only NumPy and Gymnasium."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Lock(gymnasium.Env):
    """Pays 1 only for the right digit at each of its steps. The right one follows the one shown."""

    action_space = Discrete(4, start=1)
    observation_space = Discrete(4)

    def __init__(self, length=12):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.calls = 0, 0
        return self.show(), {}

    def show(self):
        self.shown = int(self.np_random.integers(4))
        return self.shown

    def step(self, action):
        self.steps += 1
        is_wrong = action != pick_lock(self.shown)
        is_open = self.steps == self.length and not is_wrong
        return self.show(), float(is_open), bool(is_wrong or is_open), False, {"asked": self.calls}


def pick_lock(obs):
    return 1 + (obs + 1) % 4


def look_inside(env):
    env.unwrapped.calls += 1
    return pick_lock(env.unwrapped.shown)


class Aim(gymnasium.Env):
    """Pays for a number and a choice that match the target. `secret` is only a distraction."""

    action_space = Dict(push=Box(0, 10, (1,)), side=Discrete(2))
    observation_space = Dict(target=Box(-1, 1, (1,)), secret=Box(-1, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.target, *secret = self.np_random.uniform(-1, 1, 3)
        return {"target": np.float32([self.target]), "secret": np.float32(secret)}

    def step(self, action):
        self.steps += 1
        error = abs(action["push"][0] - (5 + 3 * self.target)) / 5
        reward = (action["side"] == (self.target > 0)) - error
        return self.show(), reward / 5, False, self.steps == 5, {}


def aim(obs):
    return {"push": 5 + 3 * obs["target"], "side": int(obs["target"][0] > 0)}


def miss(obs):
    return {"push": 5 - 3 * obs["target"], "side": int(obs["target"][0] < 0)}


class Dot(gymnasium.Env):
    """Pays for naming the side of the image that has a dot. Its channels come first."""

    action_space = Discrete(2)
    observation_space = Box(0, 255, (3, 32, 32), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.side, image = int(self.np_random.integers(2)), np.zeros((3, 32, 32), np.uint8)
        row = self.np_random.integers(28)
        image[0, row : row + 4, 4 + 20 * self.side : 8 + 20 * self.side] = 255
        return image

    def step(self, action):
        self.steps += 1
        reward = float(action == self.side) / 8
        return self.show(), reward, self.steps == 8, False, {}


def name_the_side(obs):
    return int(obs[:, :, 16:].any())


class Remember:
    """For `tasks.Errand`."""

    def reset(self):
        self.bit = None

    def __call__(self, obs):
        self.bit = int(obs[0]) if self.bit is None else self.bit
        return {"door": self.bit, "push": [self.bit - 0.5]}
