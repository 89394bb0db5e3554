"""Multi-agent envs that never end, and whose agents each request a decision at their own time.

Unity's envs work this way. Such an env has `agent_kinds`, a list of `AsyncKind`, and `has_teams`.
Its `reset()` and `step(actions)` return `AgentSteps`.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any, List, NamedTuple, Tuple

from outpace_worker.envs.agent_step import AgentStep
from outpace_worker.envs.policies import AgentKind, Patterns, multi_agent_spec
from outpace_worker.envs.slots import STEP_DROPPED, TRUNCATED
from outpace_worker.envs.spaces import read_spec
from outpace_worker.spec import Spec

# The agent ids and results of one tick: first the episodes that ended, then the decision requests.
AgentSteps = List[Tuple[Any, AgentStep]]

_DROPPED = AgentStep(None, 0.0, STEP_DROPPED, None)  # An action that has no result.

log = logging.getLogger("outpace")


class AsyncKind(NamedTuple):
    name: str  # As in `AgentStep.kind`.
    observation_space: Any
    action_space: Any
    usual: int  # How many agents it usually has.
    slots: int
    policy: str = ""
    team: Any = None


def has_async_agents(env: Any) -> bool:
    return hasattr(env, "agent_kinds")


def async_agents_spec(
    env: Any, image_size: tuple[int, int] | None, max_agents: int | None, policies: Patterns | None
) -> Spec:
    kinds = [
        AgentKind(
            name, read_spec(obs, action, image_size), policy, team, max_agents or slots, usual
        )
        for name, obs, action, usual, slots, policy, team in env.agent_kinds
    ]
    return replace(multi_agent_spec(kinds, policies), is_endless=True)


class _AgentEpisode:
    """The state of one agent's episode. An agent id can outlive its episode, so this is the key."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.action: Any = None
        self.repeats_left = self.requests = 0
        self.reward = self.team_reward = 0.0


class AsyncAgentsAdapter:
    """Ticks the env until an agent needs an action. Returns only the agents with a new result."""

    def __init__(self, env: Any, spec: Spec, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.end_all_episodes = False  # If set, the next step truncates every agent's episode.
        self._slots = Counter(role.name for role in spec.roles)
        self._repeat, self._tick_limit = repeat, tick_limit or math.inf
        self._episodes: dict[Any, _AgentEpisode] = {}
        self._idle_agents: set[Any] = set()  # Their current episodes began with no slot free.
        self._has_warned = False

    def reset(self, seed: int | None = None) -> dict[_AgentEpisode, AgentStep]:
        self._episodes, self.end_all_episodes = {}, False
        return self._tick_until_request(self._reset_env())

    def step(self, actions: dict[_AgentEpisode, Any]) -> dict[_AgentEpisode, AgentStep]:
        for episode, action in actions.items():
            episode.action, episode.repeats_left = action, self._repeat
            episode.reward = episode.team_reward = 0.0
        running = list(self._episodes.values())
        results = self._tick_until_request(self._tick())
        if not self.end_all_episodes:
            return results
        last = {each: results.get(each, _DROPPED) for each in running}
        return {each: step._replace(ending=step.ending or TRUNCATED) for each, step in last.items()}

    def _reset_env(self) -> AgentSteps:
        self._idle_agents.clear()
        steps: AgentSteps = self.env.reset()
        return steps

    def _tick(self) -> AgentSteps:
        steps: AgentSteps = self.env.step({a: each.action for a, each in self._episodes.items()})
        return steps

    def _tick_until_request(self, steps: AgentSteps) -> dict[_AgentEpisode, AgentStep]:
        results: dict[_AgentEpisode, AgentStep] = {}
        while not self._add_tick(steps, results):
            # An idle agent may never end its episode, so reset if only idle agents are left.
            steps = self._reset_env() if self._idle_agents and not self._episodes else self._tick()
        return results

    def _add_tick(self, steps: AgentSteps, results: dict[_AgentEpisode, AgentStep]) -> bool:
        """Add one tick to `results`, and return whether any agent now needs an action."""
        needs_action = False
        for agent, step in steps:
            if agent in self._episodes and self._episodes[agent].kind != step.kind:
                results[self._episodes.pop(agent)] = _DROPPED  # It has changed its behaviour.
            episode = self._episodes.get(agent) or self._start_episode(agent, step)
            if episode is None:
                continue
            episode.reward += step.reward
            episode.team_reward += step.team_reward or 0.0
            episode.repeats_left -= 1
            episode.requests += 1
            if step.ending:
                del self._episodes[agent]
            elif episode.repeats_left > 0:
                continue
            else:
                needs_action = True
                self.end_all_episodes |= episode.requests > self._tick_limit
            results[episode] = step._replace(reward=episode.reward, team_reward=episode.team_reward)
        return needs_action

    def _start_episode(self, agent: Any, step: AgentStep) -> _AgentEpisode | None:
        """Give an agent a slot, but only at the start of an episode, so that returns are whole."""
        if step.ending:
            self._idle_agents.discard(agent)
            return None
        taken = sum(episode.kind == step.kind for episode in self._episodes.values())
        if taken < self._slots[step.kind] and agent not in self._idle_agents:
            return self._episodes.setdefault(agent, _AgentEpisode(step.kind))
        self._idle_agents.add(agent)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The env has more agents at once than max_agents, which is %d. An extra agent gets "
                "idle actions until its episode ends. That episode is not trained on or reported.",
                self._slots[step.kind],
            )
        return None
