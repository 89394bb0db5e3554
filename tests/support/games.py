"""Small multi-agent envs with PettingZoo's APIs, whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv


class Nim(AECEnv):
    """Take one to three sticks. Whoever takes the last wins. Leaving a multiple of four is best."""

    def __init__(self, sticks=None, tax=0.0):
        """With `tax`, each move also costs the other player that much."""
        self.possible_agents, self.metadata = ["first", "second"], {}
        self._sticks, self._tax = sticks, tax

    def observation_space(self, agent):
        return Dict(sticks=Discrete(11), action_mask=Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = self.possible_agents[:], "first"
        self.sticks = self._sticks or int(np.random.randint(1, 11))
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return {"sticks": self.sticks, "action_mask": np.int8(np.arange(3) < self.sticks)}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        assert action < self.sticks
        self.sticks -= int(action) + 1
        self.agent_selection = other = "second" if agent == "first" else "first"
        has_won = float(not self.sticks)
        self._cumulative_rewards[agent] = 0
        self.rewards = {agent: has_won, other: -has_won - self._tax}
        self.terminations = dict.fromkeys(self.agents, bool(has_won))
        self._accumulate_rewards()


def best_nim_move(obs):
    return max(obs["sticks"] % 4 - 1, 0)


class Zoo:
    """Two cats name a cue of four, of which one is masked. A bird steers to the sign of its own.

    Each earns 1 a step for that, over four steps. With `memory`, a cat sees its cue only once.
    """

    def __init__(self, memory=False, image=False):
        self.possible_agents, self._memory, self._image = (
            ["cat_0", "bird_0", "cat_1"],
            memory,
            image,
        )
        self.pay = 1.0

    def set_parameter(self, name, value):
        setattr(self, name, value)

    def observation_space(self, agent):
        if agent != "bird_0":
            return Discrete(5)
        view = {"view": Box(0, 255, (16, 16, 3), np.uint8)} if self._image else {}
        return Dict(side=Box(10, 12, (1,)), **view)

    def action_space(self, agent):
        return Box(2, 4, (1,)) if agent == "bird_0" else Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.age, self.cues = self.possible_agents[:], 0, {}
        return self._observe()

    def step(self, actions):
        cues, self.age = self.cues, self.age + 1
        assert all(actions[cat] != (cues[cat] + 1) % 4 for cat in self._masked)
        assert 2 <= actions["bird_0"][0] <= 4
        actions["bird_0"] = int(actions["bird_0"][0] > 3)
        rewards = {agent: self.pay * (actions[agent] == cues[agent]) for agent in self.agents}
        obs, infos = self._observe()
        ends = dict.fromkeys(self.agents, self.age == 4)
        self.agents = self.agents * (self.age < 4)
        return obs, rewards, ends, dict.fromkeys(ends, False), infos

    @property
    def _masked(self):
        return () if self._memory else ("cat_0", "cat_1")

    def _observe(self):
        is_hidden = self._memory and self.age
        if not is_hidden:
            self.cues = {cat: np.random.randint(4) for cat in ("cat_0", "cat_1")}
        obs = {cat: 4 if is_hidden else self.cues[cat] for cat in ("cat_0", "cat_1")}
        side = self.cues["bird_0"] = np.random.randint(2)
        obs["bird_0"] = {"side": np.float32([10 + 2 * side])}
        if self._image:
            obs["bird_0"]["view"] = np.full((16, 16, 3), 200 * side, np.uint8)
        masks = {cat: np.arange(4) != (self.cues[cat] + 1) % 4 for cat in self._masked}
        return obs, {cat: {"action_mask": mask} for cat, mask in masks.items()}


class Dungeon:
    """The scout may leave, at a cost of 0.1. If it has, the knight earns 1 at step 4.

    Only the knight sees whether the treasure is real. If not, that reward is 0.5.
    """

    possible_agents = ("scout", "knight")

    def observation_space(self, agent):
        return Box(0, 4, (3,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.age, self.is_real = list(self.possible_agents), 0, np.random.randint(2)
        return self._observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.age += 1
        leaves, is_over = actions.get("scout") == 1 and self.age < 4, self.age == 4
        paid = is_over * ("scout" not in actions) * (1 + self.is_real) / 2
        ends = {"scout": leaves or is_over, "knight": is_over}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return self._observe(), {"scout": -0.1 * leaves, "knight": paid}, ends, {}, {}

    def _observe(self):
        return {
            "scout": np.float32([0, self.age, 0]),
            "knight": np.float32([1, self.age, self.is_real]),
        }
