"""Scenes that never end, whose agents each ask for a decision when they want one, as Unity's do."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import Any, List, Tuple

from outpace_worker.envs.pettingzoo import AgentStep
from outpace_worker.envs.slots import FRESH, TRUNCATED
from outpace_worker.envs.spaces import read_spec
from outpace_worker.spec import Spec

Reports = List[
    Tuple[Any, AgentStep]
]  # Of one tick, by agent: those who ended, and then those who ask.

log = logging.getLogger("outpace")


def is_crowd(env: Any) -> bool:
    return hasattr(env, "usual_agents") and hasattr(env, "seats")


def crowd_spec(env: Any, image_size: tuple[int, int] | None, most: int | None) -> Spec:
    spec, seats = read_spec(env.observation_space, env.action_space, image_size), most or env.seats
    spare = max(0, seats - env.usual_agents)
    return replace(spec, is_multi_agent=True, is_endless=True, agents=seats, spare_seats=spare)


class _Life:
    """One episode of one agent."""

    def __init__(self) -> None:
        self.action: Any = None
        self.repeats_left = self.requests = 0
        self.reward = 0.0


class AsyncAgentsAdapter:
    """In the place of a `Scene`. Its turns are by life, and only for those that have news."""

    def __init__(self, env: Any, seats: int, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.seeds_all = True
        self.is_closing = False  # Set it to end every life at the next step.
        self._seats, self._repeat, self._tick_limit = seats, repeat, tick_limit or math.inf
        self._lives: dict[Any, _Life] = {}
        self._has_warned = False

    def reset(self, seed: int | None = None) -> dict[_Life, AgentStep]:
        self._lives, self.is_closing = {}, False
        return self._until_asked(self.env.reset())

    def step(self, actions: dict[_Life, Any]) -> dict[_Life, AgentStep]:
        for life, action in actions.items():
            life.action, life.repeats_left, life.reward = action, self._repeat, 0.0
        before = list(self._lives.values())
        turns = self._until_asked(self._tick())
        if not self.is_closing:
            return turns
        # Where an action is still under way its outcome is lost, so that step is dropped.
        last = {life: turns.get(life, AgentStep(None, 0.0, FRESH, None)) for life in before}
        return {life: turn._replace(ending=turn.ending or TRUNCATED) for life, turn in last.items()}

    def _tick(self) -> Reports:
        reports: Reports = self.env.step({a: life.action for a, life in self._lives.items()})
        return reports

    def _until_asked(self, reports: Reports) -> dict[_Life, AgentStep]:
        turns: dict[_Life, AgentStep] = {}
        while not self._hear(reports, turns):
            reports = self._tick()
        return turns

    def _hear(self, reports: Reports, turns: dict[_Life, AgentStep]) -> bool:
        """Whether any life now waits for an action."""
        is_asked = False
        for agent, turn in reports:
            life = self._lives.get(agent) or (None if turn.ending else self._admit(agent))
            if life is None:
                continue
            life.reward += turn.reward
            life.repeats_left -= 1
            life.requests += 1
            if turn.ending:
                del self._lives[agent]
            elif life.repeats_left > 0:
                continue
            else:
                is_asked = True
                self.is_closing |= life.requests > self._tick_limit
            turns[life] = AgentStep(turn.observation, life.reward, turn.ending, turn.info)
        return is_asked

    def _admit(self, agent: Any) -> _Life | None:
        if len(self._lives) < self._seats:
            return self._lives.setdefault(agent, _Life())
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The scene has more than %d agents at once, and the rest are left idle until "
                "there is room. Raise max_agents.",
                self._seats,
            )
        return None
