"""Small envs, each of which stalls a plain learner in one way."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Slope(gymnasium.Env):
    """One action of three climbs, and the others slide back. Only the top pays."""

    observation_space, action_space = Box(0, 100, (1,)), Discrete(3)

    def __init__(self, top=24, prize=1.0, continuous=False, cost=0.0):
        self.top, self.prize, self.cost = top, prize, cost
        if continuous:
            self.action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.height = self.highest = self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        climbs = action == 0 if isinstance(self.action_space, Discrete) else action[0] > 0.3
        self.height = self.height + 1 if climbs else max(0, self.height - 1)
        self.highest, self.steps = max(self.highest, self.height), self.steps + 1
        has_won = bool(self.prize) and self.height == self.top
        info = {"highest": self.highest}
        reward = self.prize * has_won - self.cost * float(np.sum(np.square(action)))
        return np.float32([self.height]), reward, has_won, self.steps == 60, info


class Cue(gymnasium.Env):
    """Name a sign, which is shown at every step, only at the first, or never."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, shown="always", base=0.0, lengths=(8,), has_time_limit=False):
        self.has_time_limit = has_time_limit
        self.shown, self.base, self.lengths = shown, base, lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.choice([-1, 1]), self.np_random.choice(self.lengths)
        return self.observe(self.shown != "never"), {}

    def observe(self, is_shown):
        return np.float32([self.sign * is_shown, self.np_random.uniform(-1, 1)])

    def step(self, action):
        self.left -= 1
        reward = self.base + float(action == (self.sign > 0))
        ending = (False, self.left == 0) if self.has_time_limit else (self.left == 0, False)
        return self.observe(self.shown == "always"), reward, *ending, {}


class Pit(Cue):
    """The wrong answer leads into a pit, where nothing happens and the episode never ends."""

    def reset(self, **keywords):
        self.is_trapped = False
        return super().reset(**keywords)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.is_trapped |= not reward
        return (
            obs * (not self.is_trapped),
            float(not self.is_trapped),
            not self.is_trapped,
            False,
            {},
        )


class LostExit(Cue):
    """Every step costs 1. The first episode ends by luck, and no other does."""

    episodes = 0

    def reset(self, **keywords):
        self.episodes += 1
        return super().reset(**keywords)

    def step(self, action):
        obs, _, is_over, *_ = super().step(action)
        return obs, -1.0, is_over and self.episodes == 1, False, {}


class Sprint(gymnasium.Env):
    """Pushing pays, but only in the first steps of a long episode."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, paid_steps=20, base=2.0, noise=0.0):
        self.paid_steps, self.base, self.noise = paid_steps, base, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([1]), {}

    def step(self, action):
        reward = (self.steps < self.paid_steps) * (self.base + float(action[0]))
        self.steps += 1
        reward += self.np_random.normal(0, self.noise)
        return np.float32([self.steps < self.paid_steps]), reward, False, self.steps == 500, {}


class Savings(gymnasium.Env):
    """The first action takes 1 now, or 2 after 200 steps. A discount of 0.995 prefers the 1."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps, self.waits = 0, False
        return np.float32([0, 0]), {}

    def step(self, action):
        self.waits |= self.steps == 0 and action == 1
        self.steps += 1
        is_over = self.steps == 200
        reward = 2.0 * is_over if self.waits else float(self.steps == 1)
        return np.float32([self.steps / 200, self.waits]), reward, is_over, False, {}
