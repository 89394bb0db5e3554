"""The agents of some behaviours in a Unity scene, as an env with asynchronous agents."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from outpace_worker.envs.agent_step import AgentStep
from outpace_worker.envs.async_agents import AgentSteps, AsyncKind
from outpace_worker.envs.masks import KEY
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.simulators.adapter import Adapter, Box, Dict, MultiDiscrete, byte_box, float_box

_VARIABLE_SIZE = 4  # The client's `DimensionProperty` for the rows of a buffer sensor.


def without_team(behavior: str) -> str:
    return behavior.partition("?")[0]


class UnityAgents(Adapter):
    """Steps some of a scene's agents. The others get idle actions."""

    accepts_reset_seed = False
    has_teams = False

    def __init__(
        self, unity: Any, agents: Mapping[str, int], spare_slots: int, keys: Sequence[str] = ()
    ) -> None:
        """`agents` is the usual number for each behaviour, which may be named with its team.

        `keys` name the sensors. The defaults are obs_0, obs_1 and so on.
        """
        self.unity, self._agents, self._keys = unity, dict(agents), keys
        # The ids of each team's agents that wait for an action.
        self._requesting: dict[str, list[int]] = {}
        self.agent_kinds = [self._kind(name, usual, spare_slots) for name, usual in agents.items()]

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
        for kind in self._agents:
            for team in teams_of(self.unity, kind):
                decisions, terminals = self.unity.get_steps(team)
                if len(terminals):
                    flags = [TRUNCATED if cut else TERMINATED for cut in terminals.interrupted]
                    endings += self._results(team, kind, terminals, flags, [None] * len(flags))
                if len(decisions):
                    self._requesting[team] = decisions.agent_id.tolist()
                    flags = [0] * len(decisions)
                    requests += self._results(team, kind, decisions, flags, _masks(decisions))
        return endings + requests

    def _results(
        self, team: str, kind: str, steps: Any, endings: list[int], infos: list[Any]
    ) -> AgentSteps:
        is_png = self.unity.is_png_by_team[team]
        parts = [_as_bytes(x) if png else x for x, png in zip(steps.obs, is_png)]
        keys = self._keys_for(len(parts))
        obs = [dict(zip(keys, agent)) for agent in zip(*parts)]
        rewards, kinds = (steps.reward + steps.group_reward).tolist(), [kind] * len(obs)
        groups = [group or None for group in steps.group_id], steps.group_reward.tolist()
        results = map(AgentStep, obs, rewards, endings, infos, kinds, *groups)
        return list(zip(steps.agent_id.tolist(), results))

    def _keys_for(self, sensors: int) -> Sequence[str]:
        return self._keys or [f"obs_{index}" for index in range(sensors)]

    def _kind(self, name: str, usual: int, spare_slots: int) -> AsyncKind:
        team = teams_of(self.unity, name)[0]
        sensors, (continuous_size, branches) = self.unity.behavior_specs[team]
        spaces = map(_space_of, sensors, self.unity.is_png_by_team[team])
        observation_space = Dict(dict(zip(self._keys_for(len(sensors)), spaces)))
        parts = {
            "continuous": Box(-1.0, 1.0, (continuous_size,)),
            "discrete": MultiDiscrete(branches),
        }
        action_space: Any = Dict(parts)
        if not (continuous_size and branches):
            action_space = parts["continuous" if continuous_size else "discrete"]
        behavior, _, side = name.partition("?")
        slots = usual + spare_slots
        return AsyncKind(name, observation_space, action_space, usual, slots, behavior, side)


def _space_of(sensor: Any, is_png: bool) -> Box:
    if is_png:
        return byte_box(*sensor.shape)
    return float_box(*sensor.shape)._replace(
        is_entities=len(sensor.shape) == 2 and sensor.dimension_property[0] == _VARIABLE_SIZE,
        is_goal=len(sensor.shape) == 1 and sensor.observation_type.name == "GOAL_SIGNAL",
    )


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
