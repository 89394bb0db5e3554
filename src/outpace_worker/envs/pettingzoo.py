"""Multi-agent envs with PettingZoo's parallel API."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from outpace_worker.envs.compat import accepts_seed, as_flag, as_reward
from outpace_worker.envs.seeds import seed_globals
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.envs.spaces import read_spec
from outpace_worker.errors import EnvError, UsageError
from outpace_worker.spec import Spec


def is_parallel_env(env: Any) -> bool:
    """In PettingZoo's API the spaces are methods, which take an agent."""
    return all(callable(getattr(env, f"{side}_space", None)) for side in ("observation", "action"))


def parallel_env_spec(env: Any, image_size: tuple[int, int] | None, max_agents: int | None) -> Spec:
    """Read the Spec that all the agents share."""
    if hasattr(env, "agent_iter"):
        has_parallel_form = getattr(env, "metadata", {}).get("is_parallelizable")
        raise UsageError(
            "The env is a PettingZoo AEC env, whose agents take turns. "
            + (
                "Give its parallel_env, or wrap it in pettingzoo.utils.aec_to_parallel."
                if has_parallel_form
                else "Outpace trains only agents that act together. For a turn-based game, write "
                "a single env whose step also plays the opponent."
            )
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not (agents or max_agents):
        raise UsageError(
            "The env has no possible_agents. Give the most agents that it has at once with "
            "--set max_agents=N."
        )
    if not agents:
        env.reset()
        agents = list(env.agents)
    specs = [read_spec(env.observation_space(a), env.action_space(a), image_size) for a in agents]
    for agent, spec in zip(agents, specs):
        if specs[0].mismatch(spec) or specs[0].actions != spec.actions:
            raise UsageError(
                f"The agents {agents[0]!r} and {agent!r} have different spaces, so they cannot "
                "share a policy. Make them equal, as SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0 do."
            )
    return replace(specs[0], is_multi_agent=True, agents=max_agents or len(agents))


class AgentStep(NamedTuple):
    """One agent's result from a step. `ending` holds the status bits that end an episode."""

    observation: Any
    reward: float
    ending: int
    info: Any


class ParallelEnvAdapter:
    """Wraps one env. Returns an `AgentStep` for each agent that is present or has just left."""

    def __init__(self, env: Any, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.seed_all_generators = True
        self._repeat, self._tick_limit = repeat, tick_limit or math.inf
        self._ticks = 0

    def reset(self, seed: int | None = None) -> dict[Any, AgentStep]:
        self._ticks = 0
        if seed is not None and self.seed_all_generators:
            seed_globals(seed)
        is_seeded = seed is not None and accepts_seed(self.env)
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
        """Repeat the actions, but stop early if an agent joins or leaves."""
        results = self._tick(actions, {})
        for _ in range(self._repeat - 1):
            if results.keys() != actions.keys() or any(step.ending for step in results.values()):
                break
            results = self._tick(actions, results)
        return results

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
        timed_out, present, results = self._ticks >= self._tick_limit, set(self.env.agents), {}
        for agent in dict.fromkeys([*actions, *self.env.agents]):
            ending = TERMINATED if as_flag(terminations.get(agent, False)) else 0
            if (
                as_flag(truncations.get(agent, False))
                or timed_out
                or not (ending or agent in present)
            ):
                ending |= TRUNCATED
            if agent in actions:
                reward = as_reward(rewards.get(agent, 0.0))
                reward += earlier[agent].reward if earlier else 0.0
                obs = observations.get(agent) if ending else _observation_of(agent, observations)
                results[agent] = AgentStep(obs, reward, ending, infos.get(agent))
            elif not ending:
                results[agent] = AgentStep(
                    _observation_of(agent, observations), 0.0, 0, infos.get(agent)
                )
        return results


def _observation_of(agent: Any, observations: Mapping[Any, Any]) -> Any:
    if observations.get(agent) is None:
        raise EnvError(f"the agent {agent!r} has no observation. Return one for each of `agents`.")
    return observations[agent]
