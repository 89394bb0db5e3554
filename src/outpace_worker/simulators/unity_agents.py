"""The agents of one behaviour in a Unity scene, as a crowd."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from outpace_worker.envs.async_agents import Reports
from outpace_worker.envs.masks import KEY
from outpace_worker.envs.pettingzoo import AgentStep
from outpace_worker.envs.slots import TERMINATED, TRUNCATED
from outpace_worker.simulators.adapter import Adapter, Box, Dict, MultiDiscrete, numbers, picture


def without_team(behavior: str) -> str:
    return behavior.partition("?")[0]


class UnityAgents(Adapter):
    """Other behaviours' agents are given idle actions."""

    takes_seeds = False
    usual_agents = seats = 1

    def __init__(self, unity: Any, behavior: str, keys: Sequence[str] = ()) -> None:
        """`keys` name the sensors, which are else obs_0 and so on."""
        self.unity, self.behavior = unity, behavior
        self._asking: dict[str, list[int]] = {}  # By team.
        team = teams_of(unity, behavior)[0]
        sensors, (sizes, branches) = unity.behavior_specs[team]
        self._keys = list(keys) or [f"obs_{index}" for index in range(len(sensors))]
        self._are_bytes = unity.packed[team]
        self.observation_space = Dict(
            {
                key: (picture if is_bytes else numbers)(*sensor.shape)
                for key, sensor, is_bytes in zip(self._keys, sensors, self._are_bytes)
            }
        )
        parts = {"continuous": Box(-1.0, 1.0, (sizes,)), "discrete": MultiDiscrete(branches)}
        self.action_space = (
            Dict(parts) if sizes and branches else parts["continuous" if sizes else "discrete"]
        )

    def reset(self) -> Reports:
        self.unity.reset()
        return self.reports()

    def step(self, actions: Mapping[int, Any]) -> Reports:
        for team in self.unity.behavior_specs:
            agents = self._asking.get(team, ())
            set_actions(self.unity, team, [actions.get(agent) for agent in agents])
        self.unity.step()
        return self.reports()

    def close(self) -> None:
        self.unity.close()

    def reports(self) -> Reports:
        """Endings first: an id outlives its episode, and may ask again in the same tick."""
        endings: Reports = []
        requests: Reports = []
        self._asking = {}
        for team in teams_of(self.unity, self.behavior):
            asking, ended = self.unity.get_steps(team)
            if len(ended):
                how = [TRUNCATED if is_cut else TERMINATED for is_cut in ended.interrupted.tolist()]
                turns = map(AgentStep, self._observed(ended), _paid(ended), how, [None] * len(how))
                endings += zip(ended.agent_id.tolist(), turns)
            if len(asking):
                agents = asking.agent_id.tolist()
                seen, masks = self._observed(asking), _masks(asking)
                requests += zip(
                    agents, map(AgentStep, seen, _paid(asking), [0] * len(agents), masks)
                )
                self._asking[team] = agents
        return endings + requests

    def _observed(self, steps: Any) -> list[dict[str, Any]]:
        parts = [_as_bytes(x) if is_bytes else x for x, is_bytes in zip(steps.obs, self._are_bytes)]
        return [dict(zip(self._keys, agent)) for agent in zip(*parts)]


def set_actions(unity: Any, team: str, actions: Sequence[Any] = ()) -> None:
    """Agents that are given none get zeros, or the first choice that their masks allow."""
    asking, kinds = unity.get_steps(team)[0], unity.behavior_specs[team].action_spec
    batch = kinds.empty_action(len(asking))
    if len(actions) < len(asking) or any(action is None for action in actions):
        for branch, invalid_actions in enumerate(asking.action_mask or ()):
            batch.discrete[:, branch] = invalid_actions.argmin(axis=1)
    continuous, discrete = batch.continuous, batch.discrete
    for row, action in enumerate(actions):
        if isinstance(action, dict):
            continuous[row], discrete[row] = action["continuous"], action["discrete"]
        elif action is not None:
            (continuous if kinds.continuous_size else discrete)[row] = action
    unity.set_actions(team, batch)


def teams_of(unity: Any, behavior: str) -> list[str]:
    return [name for name in unity.behavior_specs if behavior in (name, without_team(name))]


def _paid(steps: Any) -> list[float]:
    return list((steps.reward + steps.group_reward).tolist())


def _masks(steps: Any) -> list[Any]:
    """Unity's say what is forbidden, and come even from agents that never forbid anything."""
    invalid_actions = np.concatenate(steps.action_mask, axis=1) if steps.action_mask else None
    if invalid_actions is None or not invalid_actions.any():
        return [None] * len(steps)
    return [{KEY: allowed} for allowed in ~invalid_actions]


def _as_bytes(fractions: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The client has divided a PNG's bytes by 255. The half undoes any rounding down."""
    pixels = np.empty(fractions.shape, np.uint8)
    np.multiply(fractions, 255.5, out=pixels, casting="unsafe")
    return pixels
