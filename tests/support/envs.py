"""Small envs whose right answers are known."""

import os
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Counter(gymnasium.Env):
    """Observes (instance, episode, step, last action), in an array that it reuses.

    The reward of step t is t. Even episodes terminate and odd ones are truncated.
    """

    def __init__(self, index=0, length=None):
        self.observation_space = Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = Discrete(3, start=-1)
        self.length = length or 3 + index
        self.now = np.array([index, -1, 0, 0], np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now[1:] = self.now[1] + 1, 0, 0
        return self.now, {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.now[2] < self.length
        self.now[2:] = self.now[2] + 1, action
        over, odd = self.now[2] == self.length, self.now[1] % 2 == 1
        info = {"success": not odd, "text": "hi"} if over else {"midway": 1}
        return self.now, float(self.now[2]), over and not odd, over and odd, info


class Endless(gymnasium.Env):
    """Gives the same reward at every step, and never ends."""

    def __init__(self, reward=1.0, delay=0.0):
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Discrete(2)
        self.reward, self.delay = reward, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), self.reward, False, False, {}

    def set_reward(self, reward):
        self.reward = reward
        return reward


class Quiz(gymnasium.Env):
    """One-step episodes. The observation is `show(bit)`, and the reward is `mark(bit, action)`."""

    def __init__(self, observation_space, show, action_space=None, mark=None):
        self.observation_space, self.show = observation_space, show
        self.action_space = action_space or Discrete(2)
        self.mark = mark or (lambda bit, action: float(action == bit))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.mark(self.bit, action)
        return self.show(self.bit), reward, True, False, {"success": reward > 0.5}


def stripes(bit, rng, size=150):
    """An image for `Quiz`: lines one pixel wide, across or down."""
    frame = np.zeros((size, size, 3), np.uint8)
    frame.swapaxes(0, bit)[rng.integers(2) :: 2] = 255
    return frame


def bit_quiz():
    return Quiz(Box(0, 1, (3,)), lambda bit: np.array([bit, 1 - bit, 1], np.float32))


def picture(bit, shape=(20, 24, 3), bright=255, dtype=np.uint8):
    """Bright in the top half for 0, and in the bottom half for 1. Channels last."""
    image = np.zeros(shape, dtype)
    image[bit * shape[0] // 2 :][: shape[0] // 2] = bright
    return image


def picture_quiz():
    return Quiz(Box(0, 255, (20, 24, 3), np.uint8), picture)


class Anything(gymnasium.Env):
    """Random observations and rewards in any spaces. An action outside its space is an error."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or MIXED_OBSERVATIONS
        self.action_space = action_space or MIXED_ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, dice = self.np_random.normal(), self.np_random.random()
        return self.observation_space.sample(), reward, dice < 0.1, dice > 0.9, {}


MIXED_OBSERVATIONS = Dict(
    speed=Box(-2, 5, (3,), np.float64),
    gear=Discrete(4, start=-1),
    nested=Tuple((MultiBinary(3), Dict(dice=MultiDiscrete([2, 3]), n=Box(0, 9, (2, 2), np.int32)))),
)
MIXED_ACTIONS = Dict(
    gear=Discrete(3, start=-1),
    pedals=Box(np.float32([0, -50, 1]), np.float32([1, 10, 3])),
    more=Tuple((MultiDiscrete([2, 4], start=[1, -2]), MultiBinary(2))),
)


class Tiles(gymnasium.Env):
    """Name the colour of the largest tile or of the smallest, as the goal says."""

    observation_space = Dict(tiles=Box(-2, 2, (6, 2)), goal=Discrete(2), answer=Discrete(2))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, tiles = self.np_random, np.zeros((6, 2), np.float32)
        count, goal = rng.integers(2, 4), int(rng.integers(2))
        tiles[:count] = np.c_[rng.permutation(8)[:count] / 4 + 0.25, rng.choice([-1, 1], count)]
        answer = int(tiles[(np.argmax if goal else np.argmin)(tiles[:count, 0]), 1] > 0)
        self.obs = {"tiles": tiles, "goal": goal, "answer": answer}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.obs["answer"]), True, False, {}


class Faulty(gymnasium.Env):
    """Instance 1 has the given fault from its step number `at`."""

    def __init__(self, fault, at=5, index=0):
        self.observation_space = Dict(arm=Dict(angles=Box(-1, 1, (3,))), gear=Discrete(2))
        self.action_space = Discrete(2)
        self.fault, self.at, self.index, self.steps = fault, at, index, 0

    def reset(self, *, seed=None, options=None):
        return {"arm": {"angles": np.zeros(3, np.float32)}, "gear": 0}, {}

    def step(self, action):
        self.steps += 1
        observation, reward = self.reset()[0], 1.0
        fault = self.fault if self.index == 1 and self.steps >= self.at else None
        angles = {
            "NaN": [0, 0, np.nan],
            "infinity": [0, -np.inf, 0],
            "shape": np.zeros(1),
            "text": ["a", "b", "c"],
            "large": [0, 7, 0],
        }
        if fault in angles:
            observation["arm"]["angles"] = angles[fault]
        elif fault == "missing":
            del observation["gear"]
        elif fault == "reward":
            reward = np.nan
        elif fault == "rewards":
            reward = np.ones(2)
        elif fault == "short":
            return observation, reward, False
        elif fault == "raise":
            return self.explode()
        return observation, reward, False, self.steps % 4 == 0, {}

    def explode(self):
        raise RuntimeError("the gearbox fell out")


class Noisy(Counter):
    """Prints through Python, and directly to the file descriptor."""

    def step(self, action):
        if self.now[1] == 0:
            print("chatter")
            os.write(1, b"low-level chatter\n")
        return super().step(action)


class ScriptedEnv(gymnasium.Env):
    """Observes `show(t)` at step t. With an `ending`, every fourth step ends with `last`."""

    action_space = Discrete(2)

    def __init__(self, space, show, ending=None, last=None):
        self.observation_space, self.show, self.ending, self.last = space, show, ending, last
        self.t = 0

    def reset(self, *, seed=None, options=None):
        return self.show(self.t), {}

    def step(self, action):
        self.t += 1
        if self.ending and self.t % 4 == 0:
            return self.last, 1.0, self.ending == "terminated", self.ending == "truncated", {}
        return self.show(self.t), 1.0, False, False, {}


class TwoEnvVector:
    """A vector env of two instances that does not convert their observations' dtype."""

    num_envs = 2

    def __init__(self, make, join=np.stack):
        self.envs, self.join = [make(), make()], join
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, seed=None, options=None):
        return self.join([env.reset()[0] for env in self.envs]), {}

    def step(self, actions):
        *parts, _ = zip(*(env.step(0) for env in self.envs), strict=True)
        return *(self.join(list(part)) for part in parts), {}
