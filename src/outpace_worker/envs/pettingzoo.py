"""Envs with many agents, such as PettingZoo's: their Spec, and each agent's turn at a step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from outpace_worker.envs.compat import as_flag, as_reward, takes_a_seed
from outpace_worker.envs.seeds import seed_globals
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.envs.spaces import read_spec
from outpace_worker.errors import EnvError, UsageError
from outpace_worker.spec import Spec


def is_multi_agent(env: Any) -> bool:
    """Its spaces are methods, which take an agent."""
    return all(callable(getattr(env, f"{side}_space", None)) for side in ("observation", "action"))


def scene_spec(env: Any, image_size: tuple[int, int] | None, most: int | None) -> Spec:
    """The one that all its agents share."""
    if hasattr(env, "agent_iter"):
        has_a_form = getattr(env, "metadata", {}).get("is_parallelizable")
        raise UsageError(
            "The env is a PettingZoo AEC env, whose agents take turns. "
            + (
                "Give its parallel_env, or wrap it in pettingzoo.utils.aec_to_parallel."
                if has_a_form
                else "Outpace trains only agents that act together. For a game of turns, write a "
                "single env whose step also plays the opponent."
            )
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not (agents or most):
        raise UsageError(
            "The env has no possible_agents, so it is not known how many agents it may hold at "
            "once. Say so with --set max_agents=N."
        )
    if not agents:
        env.reset()
        agents = list(env.agents)
    specs = [read_spec(env.observation_space(a), env.action_space(a), image_size) for a in agents]
    for agent, spec in zip(agents, specs):
        if specs[0].mismatch(spec) or specs[0].actions != spec.actions:
            raise UsageError(
                f"The agents {agents[0]!r} and {agent!r} have different spaces, so they cannot "
                "share a policy. Make them alike, as SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0 do."
            )
    return replace(specs[0], is_multi_agent=True, agents=most or len(agents))


class AgentStep(NamedTuple):
    """What one agent got from a step."""

    observation: Any
    reward: float
    ending: int
    info: Any


class ParallelEnvAdapter:
    """One env. Its `step` and `reset` give a turn for each agent that lives, or has just left."""

    def __init__(self, env: Any, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.seeds_all = True
        self._repeat, self._tick_limit = repeat, tick_limit or math.inf
        self._ticks = 0

    def reset(self, seed: int | None = None) -> dict[Any, AgentStep]:
        self._ticks = 0
        if seed is not None and self.seeds_all:
            seed_globals(seed)
        is_seeded = seed is not None and takes_a_seed(self.env)
        result = self.env.reset(seed=seed) if is_seeded else self.env.reset()
        parts: Any = (result, {}) if isinstance(result, Mapping) else result
        is_pair = isinstance(parts, (tuple, list)) and len(parts) == 2
        if not (is_pair and all(isinstance(part, Mapping) for part in parts)):
            raise EnvError("reset() must return two dicts by agent: observations and infos.")
        observations, infos = parts
        if not self.env.agents:
            raise EnvError("it has no agents after a reset. Begin with at least one.")
        return {
            a: AgentStep(_observation_of(a, observations), 0.0, 0, infos.get(a))
            for a in self.env.agents
        }

    def step(self, actions: dict[Any, Any]) -> dict[Any, AgentStep]:
        """Actions are repeated only while the same agents are there to take them."""
        turns = self._tick(actions, {})
        for _ in range(self._repeat - 1):
            if turns.keys() != actions.keys() or any(turn.ending for turn in turns.values()):
                break
            turns = self._tick(actions, turns)
        return turns

    def _tick(self, actions: dict[Any, Any], earlier: dict[Any, AgentStep]) -> dict[Any, AgentStep]:
        result = self.env.step(deepcopy(actions) if self._repeat > 1 else dict(actions))
        has_five = isinstance(result, tuple) and len(result) == 5
        if not (has_five and all(isinstance(part, Mapping) for part in result)):
            raise EnvError(
                "step() must return five dicts by agent: observations, rewards, terminations, "
                "truncations and infos."
            )
        observations, rewards, terminations, truncations, infos = result
        self._ticks += 1
        is_over, living, turns = self._ticks >= self._tick_limit, set(self.env.agents), {}
        for agent in dict.fromkeys([*actions, *self.env.agents]):
            ending = TERMINATED if as_flag(terminations.get(agent, False)) else 0
            if as_flag(truncations.get(agent, False)) or is_over or not (ending or agent in living):
                ending |= TRUNCATED
            if agent in actions:
                reward = as_reward(rewards.get(agent, 0.0))
                reward += earlier[agent].reward if earlier else 0.0
                seen = observations.get(agent) if ending else _observation_of(agent, observations)
                turns[agent] = AgentStep(seen, reward, ending, infos.get(agent))
            elif not ending:
                turns[agent] = AgentStep(
                    _observation_of(agent, observations), 0.0, 0, infos.get(agent)
                )
        return turns


def _observation_of(agent: Any, observations: Mapping[Any, Any]) -> Any:
    if observations.get(agent) is None:
        raise EnvError(f"the agent {agent!r} has no observation. Return one for each of `agents`.")
    return observations[agent]
