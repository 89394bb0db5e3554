"""Decide which episodes an evaluation counts, so that short episodes are not favoured."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from statistics import fmean
from typing import Any

import numpy as np

from outpace.data.episode import Episode
from outpace.data.rollout import NO_ROW, Rollout
from outpace.utils.jit import Array
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.spec import Spec

Row = dict[str, Any]

_MAX_IDLE_ROLLOUTS = 30_000


class EpisodeCounter:
    """Counts a fixed number of episodes from each env instance, however fast each one is."""

    def __init__(
        self, instances: int, spec: Spec, counted: Array, episodes: int, max_steps: int
    ) -> None:
        """`counted` says which agent slots get rows."""
        self.rows: list[Row] = []
        self.trajectories: list[int] = []  # The trajectory of each row.
        self.margins: list[float] = []  # For each game, by how much the counted agents won it.
        agents, self._counted = spec.agents, counted
        self._quotas = np.array([len(x) for x in np.array_split(range(episodes), instances)])
        self._shape, self._agents, self._max_steps = (instances, agents), agents, max_steps
        self.reset()

    @property
    def remaining(self) -> int:
        return int(self._quotas.sum())

    def reset(self, seed: int | None = None) -> None:
        """Give the envs' seed if they seed every episode."""
        instances = range(len(self._quotas))
        self.seeds = [] if seed is None else [instance_seed(seed, i) for i in instances]
        # For each instance and agent slot: the current agent's length and return, and the slot's
        # steps since the instance's episode began.
        self._lengths, self._returns = np.zeros(self._shape, int), np.zeros(self._shape)
        self._slot_steps = np.zeros(self._shape, int)
        # For each instance: the trajectories and rows of the agents that have finished.
        self._finished: list[list[tuple[int, Row]]] = [[] for _ in self._quotas]

    def add(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        """Count a rollout. Return False if an episode was capped, so the envs need a reset."""
        steps = rollout.table[rollout.steps()]
        slots = np.unravel_index(steps["trajectory"], self._shape)
        np.add.at(self._lengths, slots, 1)
        np.add.at(self._slot_steps, slots, 1)
        np.add.at(self._returns, slots, steps["reward"])
        for episode in episodes:
            instance, slot = divmod(episode.trajectory, self._agents)
            self._lengths[instance, slot] -= episode.length
            self._returns[instance, slot] -= episode.reward
            row = _row(episode.reward, episode.length, episode.info, capped=False)
            self._finished[instance].append((episode.trajectory, row))
            if episode.is_last:
                self._end_episode(instance)
                if self.seeds:
                    self.seeds[instance] = instance_seed(self.seeds[instance], instance)
        too_long = (self._slot_steps.max(axis=1) >= self._max_steps) & (self._quotas > 0)
        for instance in np.flatnonzero(too_long).tolist():
            for slot in np.flatnonzero(self._lengths[instance]).tolist():
                reward, length = self._returns[instance, slot], self._lengths[instance, slot]
                row = _row(float(reward), int(length), {}, capped=True)
                self._finished[instance].append((instance * self._agents + slot, row))
            self._end_episode(instance)
        return not too_long.any()

    def _end_episode(self, instance: int) -> None:
        if self._quotas[instance]:
            self._quotas[instance] -= 1
            seed, returns = self.seeds[instance] if self.seeds else None, defaultdict(list)
            for trajectory, row in self._finished[instance]:
                is_counted = bool(self._counted[trajectory % self._agents])
                returns[is_counted].append(row["return"])
                if is_counted:
                    self.trajectories.append(trajectory)
                    self.rows.append(row | {"seed": seed})
            self.margins.append(fmean(returns[True] or [0]) - fmean(returns[False] or [0]))
        self._finished[instance] = []
        self._slot_steps[instance] = self._lengths[instance]


class EndlessEnvCounter:
    """For a multi-agent env that never ends: counts each policy's first agents to start."""

    def __init__(
        self, instances: int, spec: Spec, counted: Array, episodes: int, max_steps: int
    ) -> None:
        self.rows: list[Row] = []
        self.trajectories: list[int] = []  # The trajectory of each row.
        self.margins: list[float] = []  # Each row's last reward, which says who won.
        self._agents, self._max_steps, self._idle_rollouts = spec.agents, max_steps, 0
        policies = [role.policy for role in spec.roles]
        self._policies = [
            name if own else None for name, own in zip(policies, counted, strict=True)
        ]
        self._left = Counter({name: episodes for name in self._policies if name is not None})
        self.reset()

    @property
    def remaining(self) -> int:
        return self._left.total()

    def reset(self, seed: int | None = None) -> None:
        self.seeds: list[int] = []  # An agent's episode has none of its own.
        self._running: dict[int, Row] = {}  # The counted episodes in progress, by trajectory.
        self._has_capped = False

    def add(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        """Count a rollout. Return False if the envs need a reset."""
        final_infos = defaultdict[int, deque[Any]](deque)
        for episode in episodes:
            final_infos[episode.trajectory].append(episode.info)
        table = rollout.table[: rollout.size]
        last_rows = dict(zip(table["trajectory"].tolist(), range(len(table)), strict=True))
        # If an instance reports other agents but not this one, a reset has removed the agent.
        reporting = {trajectory // self._agents for trajectory in last_rows}
        for trajectory in self._running.keys() - last_rows.keys():
            if trajectory // self._agents in reporting:
                del self._running[trajectory]
        for index in np.union1d(rollout.steps(), list(last_rows.values())).astype(int).tolist():
            step, trajectory = table[index], int(table[index]["trajectory"])
            if step["start"] and (trajectory in self._running or self._has_room_for(trajectory)):
                self._running[trajectory] = _row(0.0, 0, {}, capped=False)
            if step["successor"] != NO_ROW:
                has_ended = step["terminated"] or step["truncated"]
                final_info = final_infos[trajectory].popleft() if has_ended else None
                self._add_step(trajectory, step["reward"], final_info)
        self._idle_rollouts = 0 if self._running else self._idle_rollouts + 1
        if self.rows and self._idle_rollouts > _MAX_IDLE_ROLLOUTS:
            self._left.clear()  # Some behaviour has no agents.
        # Capped agents stay in their slots, so without a reset no new agent may ever start.
        return bool(self._running) or not self._has_capped

    def _policy_of(self, trajectory: int) -> Any:
        return self._policies[trajectory % self._agents]

    def _has_room_for(self, trajectory: int) -> bool:
        policy = self._policy_of(trajectory)
        return sum(self._policy_of(each) == policy for each in self._running) < self._left[policy]

    def _add_step(self, trajectory: int, reward: float, final_info: Any) -> None:
        row = self._running.get(trajectory)
        if row is None:
            return
        row["return"] += float(reward)
        row["length"] += 1
        if final_info is not None:
            row["info"] = final_info
        elif row["length"] >= self._max_steps:
            row["capped"] = self._has_capped = True
        else:
            return
        self.rows.append(self._running.pop(trajectory))
        self.trajectories.append(trajectory)
        self.margins.append(0.0 if row["capped"] else float(reward))
        self._left[self._policy_of(trajectory)] -= 1


def _row(episode_return: float, length: int, info: Any, capped: bool) -> Row:
    return {
        "return": episode_return,
        "length": length,
        "capped": capped,
        "seed": None,
        "info": info,
    }
