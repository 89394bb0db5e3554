"""The envs of the stored runs. The runs name them, so they must not change."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces

TUNE = "tune release_envs:Slow --trial-time 2s --plan inline --envs 2 --seed 0 --jobs 1 --only"
TUNE += " --space gamma=0.5..0.99 --set hidden=[4] --set rollout_steps=64 --out study"
LENGTH = 8
UNITS = np.array([1.0, 0.01, 300.0, 0.0])  # The last element never varies in training.
OFFSETS = np.array([0.0, 5.0, -1000.0, 2.0])


def readings(rng, spread):
    noise = rng.standard_normal(4) * spread
    return (OFFSETS + noise * (UNITS if spread == 1 else UNITS + 1)).astype(np.float32)


class Choices(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        if seed is not None:  # RandomState's numbers are the same in every NumPy version.
            self.rng = np.random.RandomState(seed % 2**32)
        self.steps = 0
        return self.observe()

    def step(self, action):
        reward = float(self.reward(spaces.flatten(self.action_space, action)))
        self.steps += 1
        observation, info = self.observe()
        return observation, reward, self.steps == LENGTH, False, info | {"success": reward > 0}

    def observe(self, spread=1):
        self.readings = readings(self.rng, spread)
        return self.readings, {}

    def reward(self, action):
        return 3 * self.readings[0] * (action[0] - action[-1]) + 1


class Slow(Choices):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


class Forces(Choices):
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 5]))


class Hybrid(Choices):
    action_space = spaces.Dict(gear=spaces.MultiDiscrete([2, 3]), push=spaces.Box(-2, 2, (1,)))


class Masked(Choices):
    observation_space = spaces.Dict(level=spaces.Discrete(3), readings=Choices.observation_space)

    def observe(self, spread=1):
        mask = np.arange(3) != self.rng.randint(3)
        observation = {"level": self.steps % 3, "readings": super().observe(spread)[0]}
        return observation, {"action_mask": mask}


class Camera(Choices):
    observation_space = spaces.Dict(
        depth=spaces.Box(-np.inf, np.inf, (8, 8, 1), np.float32),
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        readings=Choices.observation_space,
    )

    def observe(self, spread=1):
        return {
            "depth": (self.rng.standard_normal((8, 8, 1)) * spread).astype(np.float32),
            "image": self.rng.randint(0, 30 if spread == 1 else 256, (8, 8, 3)).astype(np.uint8),
            "readings": super().observe(spread)[0],
        }, {}


class Goals(Forces):
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(-np.inf, np.inf, (1,), np.float32),
        desired_goal=spaces.Box(-np.inf, np.inf, (1,), np.float32),
        observation=Choices.observation_space,
    )

    def observe(self, spread=1):
        observation = super().observe(spread)[0]
        goals = {"achieved_goal": observation[:1].copy(), "desired_goal": np.ones(1, np.float32)}
        return goals | {"observation": observation}, {}

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {})
        return observation, float(reward), *rest

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired)[..., 0] > 0.5).astype(np.float32)


def episodes(name, spreads=(1, 1, 8, 1000, 1e6)):
    """Observations and masks. A spread above 1 puts them far outside what training saw."""
    env = globals()[name]()
    env.reset(seed=7)
    for spread in spreads:
        steps = [env.observe(spread) for env.steps in range(LENGTH)]
        yield [(observation, info.get("action_mask")) for observation, info in steps]


def numbers(action):
    parts = [action[key] for key in sorted(action)] if isinstance(action, dict) else [action]
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


def answers(policy, episodes):
    actions, values = [], []
    for episode in episodes:
        policy.reset()
        for observation, mask in episode:
            actions.append(numbers(policy.act(observation, mask=mask)))
            values.append(policy.value(observation, mask=mask))
    return {"actions": actions, "values": values}
