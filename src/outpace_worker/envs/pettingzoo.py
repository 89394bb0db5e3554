"""Read the Spec of a PettingZoo env, and step one that has the parallel API."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from outpace_worker.envs.agent_step import AgentStep
from outpace_worker.envs.compat import accepts_seed, as_flag, as_reward
from outpace_worker.envs.policies import (
    AgentKind,
    Patterns,
    have_equal_spaces,
    match_names,
    multi_agent_spec,
)
from outpace_worker.envs.seeds import seed_globals
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.envs.spaces import read_spec
from outpace_worker.errors import EnvError, UsageError
from outpace_worker.spec import Spec


def is_pettingzoo(env: Any) -> bool:
    """In PettingZoo's APIs the spaces are methods, which take an agent."""
    return all(callable(getattr(env, f"{side}_space", None)) for side in ("observation", "action"))


def takes_turns(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def as_parallel_if_possible(env: Any) -> Any:
    """In some AEC envs the agents really act together. They step faster as a parallel env."""
    if not (takes_turns(env) and getattr(env, "metadata", {}).get("is_parallelizable")):
        return env
    from pettingzoo.utils import aec_to_parallel

    parallel = aec_to_parallel(env)
    vars(parallel).setdefault("env", env)  # Where a wrapper's inner env is looked for.
    return parallel


def pettingzoo_spec(
    env: Any,
    image_size: tuple[int, int] | None,
    max_agents: int | None,
    policies: Patterns | None,
    teams: Patterns | None,
) -> Spec:
    agents = list(getattr(env, "possible_agents", ()))
    if not (agents or max_agents):
        raise UsageError(
            "The env has no possible_agents. Give the most agents that it has at once with "
            "--set max_agents=N."
        )
    if not agents:
        env.reset()
        agents = list(env.agents)
    names = list(map(str, agents))
    specs = [read_spec(env.observation_space(a), env.action_space(a), image_size) for a in agents]
    sides = names if len(names) == 2 else list(map(_without_number, names))
    if teams:
        sides = list(map(match_names(teams, names, "teams").get, names, names))
    kinds = list(map(AgentKind, names, specs, _default_policies(names, specs), sides))
    spec = multi_agent_spec(kinds, policies)
    if max_agents and max_agents != len(agents) and not spec.policies:
        # Then any agent may take any slot.
        anyone = AgentKind("", specs[0], spec.roles[0].policy, None, max_agents, max_agents)
        spec = multi_agent_spec([anyone], None)
    return replace(spec, is_turn_based=takes_turns(env))


def _default_policies(names: list[str], specs: list[Spec]) -> list[str]:
    """Agents with equal spaces share a policy, which is named by their common prefix."""
    groups: dict[int, list[str]] = {}  # By the index of the first.
    for index, spec in enumerate(specs):
        first = next((i for i in groups if have_equal_spaces(specs[i], spec)), index)
        groups.setdefault(first, []).append(names[index])
    common = map(os.path.commonprefix, groups.values())
    prefixes = list(map(_without_number, common))
    chosen = {
        name: prefix if prefix and prefixes.count(prefix) == 1 else group[0]
        for prefix, group in zip(prefixes, groups.values())
        for name in group
    }
    return [chosen[name] for name in names]


def _without_number(name: str) -> str:
    return re.sub(r"[\W\d_]+$", "", name)


def reset_pettingzoo(env: Any, seed: int | None, seed_all_generators: bool) -> Any:
    if seed is not None and seed_all_generators:
        seed_globals(seed)
    result = env.reset(seed=seed) if seed is not None and accepts_seed(env) else env.reset()
    if not env.agents:
        raise EnvError("it has no agents after a reset. Begin with at least one.")
    return result


class ParallelEnvAdapter:
    """Wraps one env. Returns an `AgentStep` for each agent that is present or has just left."""

    def __init__(self, env: Any, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.seed_all_generators = True
        self._repeat, self._tick_limit = repeat, tick_limit or math.inf
        self._ticks = 0

    def reset(self, seed: int | None = None) -> dict[Any, AgentStep]:
        self._ticks = 0
        result = reset_pettingzoo(self.env, seed, self.seed_all_generators)
        parts: Any = (result, {}) if isinstance(result, Mapping) else result
        is_pair = isinstance(parts, (tuple, list)) and len(parts) == 2
        if not (is_pair and all(isinstance(part, Mapping) for part in parts)):
            raise EnvError("reset() must return two dicts by agent: observations and infos.")
        observations, infos = parts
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
