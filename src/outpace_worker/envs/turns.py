"""Multi-agent envs with PettingZoo's AEC API, whose agents take turns."""

from __future__ import annotations

import math
from typing import Any

from outpace_worker.envs.agent_step import ABSENT, AgentStep
from outpace_worker.envs.compat import as_flag, as_reward
from outpace_worker.envs.pettingzoo import reset_pettingzoo
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.errors import EnvError


class TurnsAdapter:
    """An agent's step lasts until its next turn, and gets all the rewards that came meanwhile."""

    def __init__(self, env: Any, turn_limit: int | None) -> None:
        self.env = env
        self.seed_all_generators = True
        self._turn_limit = turn_limit or math.inf
        self._turns: dict[Any, int] = {}  # For each agent that has had one, and has not left.
        self._early_rewards: dict[Any, float] = {}  # From before an agent's first turn.
        self._last_steps: dict[Any, AgentStep] = {}  # Of agents that left without a turn.

    def reset(self, seed: int | None = None) -> dict[Any, AgentStep]:
        self._turns, self._early_rewards, self._last_steps = {}, {}, {}
        reset_pettingzoo(self.env, seed, self.seed_all_generators)
        return self._until_a_turn({})

    def step(self, actions: dict[Any, Any]) -> dict[Any, AgentStep]:
        results, self._last_steps = self._last_steps, {}
        if not self._turns:
            return results
        self.env.step(actions[self.env.agent_selection])
        return self._until_a_turn(results)

    def _until_a_turn(self, results: dict[Any, AgentStep]) -> dict[Any, AgentStep]:
        env = self.env
        while env.agents:
            agent, (obs, reward, terminated, truncated, info) = env.agent_selection, env.last()
            ending = TERMINATED * as_flag(terminated) | TRUNCATED * as_flag(truncated)
            if not ending and self._turns.get(agent, 0) < self._turn_limit:
                results[agent] = self._turn(agent, AgentStep(obs, as_reward(reward), 0, info))
                return results
            if not ending:
                return self._truncate_all(results)
            results[agent] = self._leave(agent, AgentStep(obs, as_reward(reward), ending, info))
            env.step(None)
            if agent in env.agents:
                raise EnvError(
                    f"the agent {agent!r} has ended, but step(None) left it in `agents`. "
                    "Begin step() by calling _was_dead_step(action) for such an agent."
                )
        for agent in list(self._turns):  # The env removed it without a last turn.
            results[agent] = self._leave(agent, AgentStep(None, 0.0, TRUNCATED, None))
        return results

    def _turn(self, agent: Any, step: AgentStep) -> AgentStep:
        if step.observation is None:
            raise EnvError(f"the agent {agent!r} has no observation. Return one from observe().")
        self._turns[agent] = self._turns.get(agent, 0) + 1
        if self._turns[agent] == 1:
            self._early_rewards[agent] = step.reward
            return step
        return step._replace(reward=step.reward + self._early_rewards.pop(agent, 0.0))

    def _leave(self, agent: Any, step: AgentStep) -> AgentStep:
        if self._turns.pop(agent, 0):
            return step._replace(reward=step.reward + self._early_rewards.pop(agent, 0.0))
        # It gets one step that does nothing, so that a game won without a move still counts.
        self._last_steps[agent] = step
        return AgentStep(ABSENT, 0.0, 0, None)

    def _truncate_all(self, results: dict[Any, AgentStep]) -> dict[Any, AgentStep]:
        env = self.env
        for agent in list(self._turns):
            reward = as_reward(env._cumulative_rewards[agent])
            step = AgentStep(env.observe(agent), reward, TRUNCATED, env.infos.get(agent))
            results[agent] = self._leave(agent, step)
        return results
