"""Step multi-agent env instances. Each agent gets a slot, a trajectory, for one episode."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.masks import call_mask_method
from outpace_worker.envs.pettingzoo import AgentStep
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, ENV_CONTINUES, READY, TERMINATED
from outpace_worker.errors import EnvError, raise_env_error, raise_read_error


class MultiAgentRunner(SerialRunner):
    """Steps `ParallelEnvAdapter`s or `AsyncAgentsAdapter`s.

    To step an instance, `step` must be given all of that instance's READY trajectories.
    """

    accepts_repeated_ids = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each instance, the trajectory of each agent that is present.
        self._agent_slots: list[dict[Any, int]] = [{} for _ in self.instances]
        self._agent_episodes = [0] * len(self.instances)
        self._ages = [0] * len(self.slots.status)

    def age(self, trajectory: int) -> int:
        return self._ages[trajectory]

    def trajectories_of(self, instance: int) -> slice:
        return slice(instance * self.spec.agents, (instance + 1) * self.spec.agents)

    def is_parked(self, instance: int) -> bool:
        return not self._agent_slots[instance]

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        super().reset(seed)
        return np.flatnonzero(self.slots.status)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        actions = dict(zip(ids.tolist(), self._decode(rows)))
        status, reported, capture_hook = self.slots.status, [], self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        for instance in dict.fromkeys(trajectory // self.spec.agents for trajectory in actions):
            trajectories, agents = self.trajectories_of(instance), self._agent_slots[instance]
            by_agent = {agent: actions[i] for agent, i in agents.items() if self._status[i] & READY}
            try:
                results = self._steps[instance](by_agent)
            except Exception as error:
                raise_env_error(error, "step()", instance)
            status[trajectories] = 0
            try:
                self._write_results(instance, results)
            except Exception as error:
                raise_read_error(error, "step()", instance)
            ended = trajectories.start + np.flatnonzero(status[trajectories] & ENDED)
            if not self.spec.is_endless:
                status[ended if agents else ended[:-1]] |= ENV_CONTINUES
            elif agents:
                self._count_agent_episodes(instance, len(ended))
            if not agents:
                endings = status[trajectories].copy()
                self._finish_episode(instance)
                status[trajectories] |= endings
            reported += (trajectories.start + np.flatnonzero(status[trajectories])).tolist()
        if capture_hook:
            capture_hook.after(np.array(reported, np.int64))
        return np.array(reported, np.int64)

    def begin(self, instance: int, seed: int | None) -> None:
        start = perf_counter()
        self._agent_slots[instance].clear()
        self.slots.status[self.trajectories_of(instance)] = 0
        try:
            results = self._reset_instance(instance, seed)
        except Exception as error:
            raise_env_error(error, "reset()", instance)
        try:
            self._write_results(instance, results)
        except Exception as error:
            raise_read_error(error, "reset()", instance)
        self.reset_seconds += perf_counter() - start

    def _count_agent_episodes(self, instance: int, ended: int) -> None:
        """For recycling, count one episode of an endless env per `usual_agents` agent episodes."""
        self._agent_episodes[instance] += ended
        if self._agent_episodes[instance] >= self.spec.usual_agents:
            self._agent_episodes[instance] = 0
            if self._episodes_left[instance] <= 1:
                self.instances[instance].end_all_episodes = True
            else:
                self._episodes_left[instance] -= 1
                self.episodes_ended += 1

    def _write_results(self, instance: int, results: dict[Any, AgentStep]) -> None:
        """New agents come last in `results`, so they can take the slots of agents that left."""
        slots, agents = self.slots, self._agent_slots[instance]
        method, masks = self._mask_methods[instance], {}
        if method and not all(result.ending for result in results.values()):
            masks = call_mask_method(method)
            if not isinstance(masks, Mapping):
                raise EnvError("action_masks() must return a dict, with a mask for each agent.")
        for agent, (obs, reward, ending, info) in results.items():
            if agent in agents:
                self._reward[agents[agent]], self._infos[agents[agent]] = reward, info
                self._ages[agents[agent]] += 1
            else:
                agents[agent] = self._free_slot(instance)
                self._ages[agents[agent]] = 0
            trajectory = agents.pop(agent) if ending else agents[agent]
            self._status[trajectory] |= ending or READY
            if ending:
                slots.final_info[trajectory] = info_numbers(info)
            if obs is None:  # The agent left with no final observation, so use the previous one.
                slots.keep_as_final(trajectory)
                continue
            if not ending:
                self._write[trajectory](obs)
            elif not self._write_final[trajectory](obs, ending & TERMINATED):
                continue
            if self._masks:
                mask = self._masks.find(obs, info, partial(masks.get, agent))
                target = slots.final if ending else slots.current
                self._masks.write(target, trajectory, mask, is_final=bool(ending))
            if self.expert and not ending:
                env, is_first = self.instances[instance].env, not self._ages[trajectory]
                self.expert.ask(trajectory, obs, is_first, env, agent)

    def _free_slot(self, instance: int) -> int:
        trajectories = self.trajectories_of(instance)
        taken = set(self._agent_slots[instance].values())
        for trajectory in range(trajectories.start, trajectories.stop):
            if trajectory not in taken:
                return trajectory
        raise EnvError(
            f"it has more than {self.spec.agents} agents at once. List them all in "
            "possible_agents, or raise max_agents."
        )
