"""Teams of agents in one env instance, which share a reward.

An agent that leaves before its team goes on taking steps, which do nothing and earn the team's
reward. So it is credited, with the right discount, for what its teammates achieve afterwards.
The critic sees the mean observation of an agent's teammates.
"""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, Mapping

import numpy as np

from outpace_worker.envs.agent_step import ABSENT, AgentStep
from outpace_worker.envs.policies import Patterns
from outpace_worker.envs.slots import READY, TERMINATED, TRUNCATED, Slots
from outpace_worker.spec import Spec

OWN_INPUTS = 2  # Before the mean: whether the agent is present, and how many teammates are.


class _Team:
    def __init__(self) -> None:
        self.present: list[Any] = []  # The oldest first.
        self.absent: dict[Any, Any] = {}  # The last `info` of each.
        self.earned: dict[Any, float] = {}  # Each member's sum of `team_reward`.


class Teams:
    def __init__(self, spec: Spec, patterns: Patterns) -> None:
        """`patterns` are for PettingZoo. With none, only the critic treats all as a team."""
        self._patterns = patterns or ({} if spec.is_endless else {"all": ["*"]})
        # In a game of turns, a teammate's reward would include what the agent has had already.
        self._keeps_the_absent = spec.is_endless or (bool(patterns) and not spec.is_turn_based)
        self._width = spec.team_inputs - OWN_INPUTS
        self._inputs = slice(self._width, self._width + spec.team_inputs)
        self._teams: dict[Any, _Team] = {}

    def clear(self) -> None:
        self._teams = {}

    def without_the_absent(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        absent = {agent for team in self._teams.values() for agent in team.absent}
        return {agent: action for agent, action in actions.items() if agent not in absent}

    def with_the_absent(self, results: dict[Any, AgentStep]) -> dict[Any, AgentStep]:
        known = {agent for team in self._teams.values() for agent in team.present}
        changed = {agent: step for agent, step in results.items() if agent in known}
        for team in self._teams.values():
            self._step_team(team, changed)
        self._teams = {key: team for key, team in self._teams.items() if team.present}
        new = {agent: step for agent, step in results.items() if agent not in known}
        for agent, step in new.items():
            named = (
                k
                for k, own in self._patterns.items()
                if any(fnmatchcase(str(agent), p) for p in own)
            )
            key = next(named, step.team)
            if key is not None and not step.ending:
                self._join(self._teams.setdefault(key, _Team()), agent, step, changed)
        return {**changed, **{agent: step for agent, step in new.items() if agent not in changed}}

    def keep_as_final(self, slots: Slots, trajectory: int) -> None:
        inputs = self._inputs
        slots.final.vector[trajectory, inputs] = slots.current.vector[trajectory, inputs]

    def write_inputs(self, slots: Slots, trajectories: Mapping[Any, int]) -> None:
        """Write what the critic sees of its team, for each agent that is about to act."""
        vector, width = slots.current.vector, self._width
        ready = {agent: row for agent, row in trajectories.items() if slots.status[row] & READY}
        vector[list(ready.values()), self._inputs] = np.eye(1, width + OWN_INPUTS)  # With no team.
        for team in self._teams.values():
            total = vector[[trajectories[agent] for agent in team.present], :width].sum(axis=0)
            for agent in ready.keys() & {*team.present, *team.absent}:
                row, is_present = ready[agent], agent not in team.absent
                mates = len(team.present) - is_present
                mean = (total - is_present * vector[row, :width]) / max(mates, 1)
                vector[row, self._inputs] = np.concatenate([(is_present, mates), mean])

    def _step_team(self, team: _Team, results: dict[Any, AgentStep]) -> None:
        # Every member reports the same reward, each at its own time. So only one is followed.
        for agent in results.keys() & team.present:
            team.earned[agent] += results[agent].team_reward or 0.0
        oldest, total = results.get(team.present[0]), team.earned[team.present[0]]
        leaving = [agent for agent in team.present if agent in results and results[agent].ending]
        team.present = [agent for agent in team.present if agent not in leaving]
        for agent, info in team.absent.items():
            if oldest is None:
                break
            reward = oldest.reward if oldest.team_reward is None else total - team.earned[agent]
            team.earned[agent] = total
            results[agent] = (
                AgentStep(ABSENT, reward, 0, None)
                if team.present
                else AgentStep(None, reward, oldest.ending, info)
            )
        for agent in leaving:
            if team.present and self._keeps_the_absent and results[agent].ending & TERMINATED:
                team.absent[agent] = results[agent].info
                results[agent] = AgentStep(ABSENT, results[agent].reward, 0, None)

    def _join(
        self, team: _Team, agent: Any, step: AgentStep, results: dict[Any, AgentStep]
    ) -> None:
        """A new member replaces one that left. Otherwise a team that never ends would fill up."""
        members = [*team.present, *team.absent]
        earned = team.earned[members[0]] if members else 0.0
        team.earned = {**{each: team.earned[each] for each in members}, agent: earned}
        team.present.append(agent)
        if team.absent:
            replaced = agent if agent in team.absent else next(iter(team.absent))
            reward = results[replaced].reward if replaced in results else 0.0
            last = AgentStep(None, reward, TRUNCATED, team.absent.pop(replaced))
            results[replaced] = step._replace(reward=reward) if replaced is agent else last
