"""Envs that need a GRU, an action mask, relabelled goals or many agents."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from outpace_worker.envs.agent_step import AgentStep
from outpace_worker.envs.async_agents import AsyncKind
from outpace_worker.envs.slots import TERMINATED, TRUNCATED


class Errand(gymnasium.Env):
    """Shows a bit, then blanks, and at last pays for a choice and a number that both recall it.

    With `masked`, it raises at any choice that its mask forbids. The right one never is.
    """

    observation_space = Box(0, 1, (3,))
    action_space = Dict(door=Discrete(4), push=Box(-1, 1, (1,)))

    def __init__(self, length=5, masked=False):
        self.length, self.masked = length, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([self.bit, 1 - self.bit, 0]), self.info()

    def info(self):
        self.masked_door = int(self.np_random.integers(2, 4)) if self.masked else None
        return {"action_mask": {"door": np.arange(4) != self.masked_door}} if self.masked else {}

    def step(self, action):
        assert action["door"] != self.masked_door
        self.steps += 1
        over = self.steps == self.length
        reward = (int(action["door"] == self.bit) + int((action["push"][0] > 0) == self.bit)) / 2
        return (
            np.float32([0, 0, self.steps == self.length - 1]),
            over * reward,
            over,
            False,
            self.info(),
        )


class Shelf(gymnasium.Env):
    """Item i pays i, but is there only half of the time, and the observation does not say when.

    `mask_in` is where the mask is. Taking what is not there raises, or costs 10 if `lenient`.
    """

    action_space = Discrete(4, start=1)

    def __init__(self, mask_in="info", lenient=False):
        self.mask_in, self.lenient = mask_in, lenient
        self.observation_space = Box(0, 1, (1,))
        if mask_in == "observation":
            self.observation_space = Dict(action_mask=Box(0, 1, (4,), np.int8), x=Box(0, 1, (1,)))
        if mask_in == "method":
            self.action_masks = lambda: self.there.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.restock()

    def restock(self, over=False):
        self.there = (self.np_random.random(4) < [1, 0.5, 0.5, 0.5]) & (not over)
        seen, mask = np.zeros(1, np.float32), self.there.astype(np.int8)
        if self.mask_in == "observation":
            return {"action_mask": mask, "x": seen}, {}
        return seen, {"action_mask": mask} if self.mask_in == "info" else {}

    def step(self, action):
        assert self.there[action - 1] or self.lenient, "it is not there"
        self.steps += 1
        reward = float(action) if self.there[action - 1] else -10.0
        regret = 1 + np.flatnonzero(self.there)[-1] - reward
        seen, info = self.restock(over=self.steps == 4)
        return seen, reward, self.steps == 4, False, info | {"regret": regret}


class Dials(Shelf):
    """Two discrete branches, with the mask that the test gives."""

    action_space = MultiDiscrete([2, 3])

    def __init__(self, mask):
        self.observation_space, self.mask = Box(0, 1, (1,)), mask

    def restock(self, over=False):
        return np.zeros(1, np.float32), {"action_mask": self.mask}

    def step(self, action):
        return np.zeros(1, np.float32), float(action @ [10, 1]), True, False, {}


class Reach(gymnasium.Env):
    """A point is paid 0 at a small goal, and -1 elsewhere. By chance it almost never gets there."""

    def __init__(self, axes=4, batches=True):
        space = Box(-3, 3, (axes,))
        self.observation_space = Dict(observation=space, achieved_goal=space, desired_goal=space)
        self.action_space, self.axis = Box(-1, 1, (axes,)), -1 if batches else None

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=self.axis) > 0.25)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, *self.action_space.shape))
        self.steps = 0
        return self.seen(), {}

    def seen(self):
        return {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}

    def step(self, action):
        self.steps += 1
        self.at = (self.at + 0.25 * action).clip(-3, 3)
        reward = self.compute_reward(self.at, self.goal, {})
        return self.seen(), reward, False, self.steps == 12, {"success": reward == 0}


class Lobby:
    """A parallel env. Agent i joins at tick i, lives for i + 2, and is paid for saying its bit.

    It observes (instance, agent, age, bit). Even agents terminate and odd ones are truncated. With
    `masked`, a third choice is forbidden. Instance 0 raises at its tick `fails_at`.
    """

    def __init__(self, index=0, agents=4, listed=True, masked=False, fails_at=None):
        self.index, self.count, self.masked = index, agents, masked
        self.fails_at, self.all_ticks = fails_at if index == 0 else None, 0
        if listed:
            self.possible_agents = list(range(agents))

    def observation_space(self, agent):
        return Box(0, 100, (4,))

    def action_space(self, agent):
        return Discrete(2 + self.masked)

    def reset(self, seed=None, options=None):
        self.rng = (
            self.rng if seed is None and hasattr(self, "rng") else np.random.default_rng(seed)
        )
        self.tick, self.agents = 0, [0]
        return self.look(self.agents)

    def look(self, agents):
        self.bits = {agent: int(self.rng.integers(2)) for agent in agents}
        seen = {a: np.float32([self.index, a, self.tick - a, self.bits[a]]) for a in agents}
        mask = {"action_mask": [1, 1, 0]} if self.masked else {}
        return seen, {agent: {"agent": agent, **mask} for agent in agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert max(actions.values()) < 2
        self.tick, self.all_ticks = self.tick + 1, self.all_ticks + 1
        if self.all_ticks == self.fails_at:
            raise RuntimeError("the lobby is on fire")
        rewards = {agent: float(action == self.bits[agent]) for agent, action in actions.items()}
        there = self.agents + [self.tick] * (self.tick < self.count)
        over = {agent: self.tick - agent == agent + 2 for agent in there}
        self.agents = [agent for agent in there if not over[agent]]
        seen, infos = self.look(there)
        ends = ({a: over[a] and a % 2 == odd for a in there} for odd in (0, 1))
        return seen, rewards, *ends, infos


class Street:
    """Asynchronous agents, like the Unity adapter's. Agent n needs an action every n + 1 ticks."""

    agent_kinds = (
        AsyncKind("", gymnasium.spaces.Box(0, 9, (3,)), gymnasium.spaces.Discrete(3), 4, 6),
    )
    has_teams = False

    @staticmethod
    def span(agent):
        return agent + 2

    def reset(self):
        self._ticks, self._ages = 0, [0] * 4
        return [(agent, AgentStep([agent, 0, 0], 99.0, 0, None)) for agent in range(4)]

    def step(self, actions):
        self._ticks += 1
        endings, requests = [], []
        for agent in (agent for agent in range(4) if self._ticks % (agent + 1) == 0):
            self._ages[agent] += 1
            action = int(actions.get(agent) or 0)
            step = AgentStep([agent, self._ages[agent], action], 10.0 * agent + action, 0, None)
            if self._ages[agent] == self.span(agent):
                ending = TRUNCATED if agent % 2 else TERMINATED
                endings.append((agent, step._replace(ending=ending, info={"agent": agent})))
                self._ages[agent], step = 0, AgentStep([agent, 0, 0], 99.0, 0, None)
            requests.append((agent, step))
        return endings + requests
