"""The agents of one behaviour in a Unity scene, as an env with asynchronous agents."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from outpace_worker.envs.async_agents import AgentSteps
from outpace_worker.envs.masks import KEY
from outpace_worker.envs.pettingzoo import AgentStep
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.simulators.adapter import Adapter, Box, Dict, MultiDiscrete, byte_box, float_box


def without_team(behavior: str) -> str:
    return behavior.partition("?")[0]


class UnityAgents(Adapter):
    """Steps the agents of one behaviour. The agents of other behaviours get idle actions."""

    accepts_reset_seed = False
    usual_agents = agent_slots = 1

    def __init__(self, unity: Any, behavior: str, keys: Sequence[str] = ()) -> None:
        """`keys` name the sensors. The defaults are obs_0, obs_1 and so on."""
        self.unity, self.behavior = unity, behavior
        # The ids of each team's agents that wait for an action.
        self._requesting: dict[str, list[int]] = {}
        team = teams_of(unity, behavior)[0]
        sensors, (continuous_size, branches) = unity.behavior_specs[team]
        self._keys = list(keys) or [f"obs_{index}" for index in range(len(sensors))]
        self._is_png = unity.is_png_by_team[team]
        self.observation_space = Dict(
            {
                key: (byte_box if is_png else float_box)(*sensor.shape)
                for key, sensor, is_png in zip(self._keys, sensors, self._is_png)
            }
        )
        parts = {
            "continuous": Box(-1.0, 1.0, (continuous_size,)),
            "discrete": MultiDiscrete(branches),
        }
        self.action_space: Any = Dict(parts)
        if not (continuous_size and branches):
            self.action_space = parts["continuous" if continuous_size else "discrete"]

    def reset(self) -> AgentSteps:
        self.unity.reset()
        return self.read_steps()

    def step(self, actions: Mapping[int, Any]) -> AgentSteps:
        for team in self.unity.behavior_specs:
            agents = self._requesting.get(team, ())
            set_actions(self.unity, team, [actions.get(agent) for agent in agents])
        self.unity.step()
        return self.read_steps()

    def close(self) -> None:
        self.unity.close()

    def read_steps(self) -> AgentSteps:
        """List ended episodes first, because an id may end and request a decision in one tick."""
        endings: AgentSteps = []
        requests: AgentSteps = []
        self._requesting = {}
        for team in teams_of(self.unity, self.behavior):
            decisions, terminals = self.unity.get_steps(team)
            if len(terminals):
                flags = [TRUNCATED if cut else TERMINATED for cut in terminals.interrupted.tolist()]
                obs, infos = self._observations(terminals), [None] * len(flags)
                steps = map(AgentStep, obs, _rewards(terminals), flags, infos)
                endings += zip(terminals.agent_id.tolist(), steps)
            if len(decisions):
                agents = self._requesting[team] = decisions.agent_id.tolist()
                obs, infos = self._observations(decisions), _masks(decisions)
                steps = map(AgentStep, obs, _rewards(decisions), [0] * len(agents), infos)
                requests += zip(agents, steps)
        return endings + requests

    def _observations(self, steps: Any) -> list[dict[str, Any]]:
        parts = [_as_bytes(x) if is_png else x for x, is_png in zip(steps.obs, self._is_png)]
        return [dict(zip(self._keys, agent)) for agent in zip(*parts)]


def set_actions(unity: Any, team: str, actions: Sequence[Any] = ()) -> None:
    """Set a team's actions. An agent without one gets zeros, or its first valid choice."""
    decisions, action_spec = unity.get_steps(team)[0], unity.behavior_specs[team].action_spec
    batch = action_spec.empty_action(len(decisions))
    if len(actions) < len(decisions) or any(action is None for action in actions):
        for branch, invalid_actions in enumerate(decisions.action_mask or ()):
            batch.discrete[:, branch] = invalid_actions.argmin(axis=1)
    continuous, discrete = batch.continuous, batch.discrete
    for row, action in enumerate(actions):
        if isinstance(action, dict):
            continuous[row], discrete[row] = action["continuous"], action["discrete"]
        elif action is not None:
            (continuous if action_spec.continuous_size else discrete)[row] = action
    unity.set_actions(team, batch)


def teams_of(unity: Any, behavior: str) -> list[str]:
    return [name for name in unity.behavior_specs if behavior in (name, without_team(name))]


def _rewards(steps: Any) -> list[float]:
    return list((steps.reward + steps.group_reward).tolist())


def _masks(steps: Any) -> list[Any]:
    """Invert Unity's masks, which mark invalid actions. Drop them if they forbid nothing."""
    invalid_actions = np.concatenate(steps.action_mask, axis=1) if steps.action_mask else None
    if invalid_actions is None or not invalid_actions.any():
        return [None] * len(steps)
    return [{KEY: allowed} for allowed in ~invalid_actions]


def _as_bytes(fractions: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Undo the client's division by 255. The extra half makes up for rounding down."""
    pixels = np.empty(fractions.shape, np.uint8)
    np.multiply(fractions, 255.5, out=pixels, casting="unsafe")
    return pixels
