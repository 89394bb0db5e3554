"""Step multi-agent env instances. Each agent gets a slot, a trajectory, for one episode."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from outpace_worker.envs.actions import each_decoder, idle_action, nearest_zero
from outpace_worker.envs.agent_step import ABSENT, AgentStep
from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.masks import MaskReader, call_mask_method
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.policies import Patterns, PolicyColumns, columns_by_policy, columns_by_slot
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, ENV_CONTINUES, READY, TERMINATED, Slots
from outpace_worker.envs.teams import Teams
from outpace_worker.errors import EnvError, raise_env_error, raise_read_error


class _PolicySlots:
    """Reads and writes one policy's columns."""

    def __init__(self, columns: PolicyColumns, slots: Slots, reads_masks: bool) -> None:
        self.columns, self.slots = columns, slots.of_policy(columns)
        self.decode = each_decoder(columns.spec)
        self.writer = ObservationWriter(columns.spec)
        self.masks = MaskReader(columns.spec) if reads_masks and columns.spec.branches else None


class MultiAgentRunner(SerialRunner):
    """Steps `ParallelEnvAdapter`s, `TurnsAdapter`s or `AsyncAgentsAdapter`s.

    To step an instance, `step` must be given all of that instance's READY trajectories.
    """

    accepts_repeated_ids = False

    def __init__(self, *args: Any, teams: Patterns) -> None:
        super().__init__(*args)
        spec, slots = self.spec, self.slots
        # For each instance, the trajectory of each agent that is present.
        self._agent_slots: list[dict[Any, int]] = [{} for _ in self.instances]
        self._agent_episodes = [0] * len(self.instances)
        self._ages = [0] * len(slots.status)
        self._teams = [Teams(spec, teams) for _ in self.instances if spec.team_inputs]
        self._slots_by_role: dict[str, list[int]] = {}
        for slot, role in enumerate(spec.roles):
            self._slots_by_role.setdefault(role.name, []).append(slot)
        self._blank, self._idle = nearest_zero(spec.vectors), idle_action(spec)
        self._policies = [
            _PolicySlots(columns, slots, bool(self._masks)) for columns in columns_by_policy(spec)
        ]
        by_name = {policy.columns.name: policy for policy in self._policies}
        self._policy_of = [by_name[own.name] for own in columns_by_slot(spec)] * len(self.instances)
        for trajectory, policy in enumerate(self._policy_of if spec.policies else ()):
            self._write[trajectory] = policy.writer.to_row(policy.slots.current, trajectory)
            self._write_final[trajectory] = policy.writer.to_final(policy.slots, trajectory)
            unused = np.setdiff1d(np.arange(spec.vector_size), policy.columns.vector)
            for observations in (slots.current, slots.final):  # Zeros may be out of bounds.
                observations.vector[trajectory, unused] = self._blank[unused]

    @property
    def has_masks(self) -> bool:
        return any(policy.masks and policy.masks.is_in_use for policy in self._policies)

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
        actions = self._decode_each(ids, rows)
        status, reported, capture_hook = self.slots.status, [], self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        for instance in dict.fromkeys((ids // self.spec.agents).tolist()):
            trajectories, agents = self.trajectories_of(instance), self._agent_slots[instance]
            by_agent = {agent: actions[i] for agent, i in agents.items() if self._status[i] & READY}
            if self._teams:
                by_agent = self._teams[instance].without_the_absent(by_agent)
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
        if self._teams:
            self._teams[instance].clear()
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

    def _decode_each(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> dict[int, Any]:
        if not self.spec.policies:
            return dict(zip(ids.tolist(), self._decode(rows)))
        actions: dict[int, Any] = {}
        for policy in self._policies:
            is_own = policy.columns.slots[ids % self.spec.agents]
            own = policy.decode(rows[is_own][:, policy.columns.actions])
            actions.update(zip(ids[is_own].tolist(), own))
        return actions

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
        teams = self._teams[instance] if self._teams else None
        for agent, step in (teams.with_the_absent(results) if teams else results).items():
            if agent in agents:
                self._reward[agents[agent]], self._infos[agents[agent]] = step.reward, step.info
                self._ages[agents[agent]] += 1
                if step.info and not step.ending:
                    self._info_means.add(agents[agent], step.info)
            else:
                agents[agent] = self._free_slot(instance, step.kind or str(agent))
                self._ages[agents[agent]] = 0
                self._info_means.clear(agents[agent])
            trajectory = agents.pop(agent) if step.ending else agents[agent]
            self._status[trajectory] |= step.ending or READY
            if step.ending:
                numbers = info_numbers(step.info) if step.info else {}
                slots.final_info[trajectory] = self._info_means.finish(trajectory, numbers)
                if teams:
                    teams.keep_as_final(slots, trajectory)
            self._write_observation(trajectory, agent, step, partial(masks.get, agent))
        if teams:
            teams.write_inputs(slots, agents)

    def _write_observation(self, trajectory: int, agent: Any, step: AgentStep, mask: Any) -> None:
        obs, ending, policy = step.observation, step.ending, self._policy_of[trajectory]
        if obs is None:  # The agent left with no final observation, so use the previous one.
            self.slots.keep_as_final(trajectory)
            return
        if obs is ABSENT:
            for array in self.slots.current.arrays:
                array[trajectory] = 0
            self.slots.current.vector[trajectory] = self._blank
            if self.expert:
                self.slots.expert_action[trajectory] = self._idle
            return
        if not ending:
            self._write[trajectory](obs)
        elif not self._write_final[trajectory](obs, ending & TERMINATED):
            return
        if policy.masks:
            target = policy.slots.final if ending else policy.slots.current
            found = None if ending & TERMINATED else policy.masks.find(obs, step.info, mask)
            policy.masks.write(target, trajectory, found, is_final=bool(ending))
        if self.expert and not ending:
            env = self.instances[trajectory // self.spec.agents].env
            self.expert.ask(trajectory, obs, not self._ages[trajectory], env, agent)

    def _free_slot(self, instance: int, role: str) -> int:
        spec, taken = self.spec, set(self._agent_slots[instance].values())
        others = () if spec.policies else range(spec.agents)
        for slot in chain(self._slots_by_role.get(role, ()), others):
            if instance * spec.agents + slot not in taken:
                return instance * spec.agents + slot
        raise EnvError(
            f"it has more than {spec.agents} agents at once, or no slot for {role!r}. "
            "List them all in possible_agents, or raise max_agents."
        )
