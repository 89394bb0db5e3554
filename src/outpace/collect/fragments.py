"""Rollout fragments, as actors send them, and how the trainer joins them into a rollout."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from outpace.collect.collector import Collector
from outpace.data.episode import Episode
from outpace.data.rollout import NO_ROW, Rollout
from outpace.nn.policy import NetworkSpec
from outpace.processes.restart_policy import RestartPolicy
from outpace.run.phases import COLLECTION_PHASES, QUEUED
from outpace.utils.jit import Array


class Fragment(NamedTuple):
    columns: list[Array]
    carried: Array  # For each trajectory, the row that repeats the previous fragment's last row.
    heads: Array  # For each trajectory, the row that will begin the next fragment.
    hindsight: dict[int, dict[str, Any]]
    steps: int
    episodes: list[Episode]
    seconds: dict[str, float]
    wants_recycling: bool  # Every env instance is waiting to be recycled.
    queued: float = 0.0  # Of the seconds, those in which the actor waited for a core.

    @classmethod
    def of(
        cls, collector: Collector, steps: int, is_fresh: bool, wants_recycling: bool = False
    ) -> Fragment:
        """A fresh fragment continues nothing that the trainer has."""
        carried = np.full_like(collector.carried, NO_ROW) if is_fresh else collector.carried
        return cls(
            collector.rollout.used(), carried, collector.heads, collector.rollout.hindsight, steps,
            collector.take_episodes(), collector.take_seconds(), wants_recycling,
        )  # fmt: skip

    def note_episode_ends(self, restart_policy: RestartPolicy, instances: int) -> None:
        """Tell the restart policy at which of the worker's steps a first episode could end."""
        for episode in self.episodes[: 2 * len(self.heads)]:
            if episode.is_last:
                restart_policy.note_episode_end(episode.length * instances)


class FragmentMerger:
    """Each actor's fragments must come in the order that it made them."""

    def __init__(self, network: NetworkSpec, overlap: bool) -> None:
        self.waited = 0.0  # Its owner adds the time that it spends waiting for fragments.
        self._network = network
        self._rollouts = deque(Rollout(network.spec, 0) for _ in range(1 + overlap))
        self._tails: dict[Hashable, Array] = {}  # By actor: each trajectory's last row.
        self._episodes: list[Episode] = []
        self._actor_seconds = dict.fromkeys(COLLECTION_PHASES, 0.0)
        self._queued = 0.0

    def begin(self, capacity: int) -> Rollout:
        self._rollouts.rotate()
        if len(self._rollouts[0].table) < capacity:
            self._rollouts[0] = Rollout(self._network.spec, capacity, self._network.rnn_size)
        rollout = self._rollouts[0]
        rollout.size, rollout.hindsight, rollout.newcomers, self._tails = 0, {}, [], {}
        return rollout

    def add(self, fragment: Fragment, first_instance: int) -> bool:
        """Returns False if the rollout has no room for it."""
        rollout, first = self._rollouts[0], first_instance * self._network.spec.agents
        if rollout.size + len(fragment.columns[0]) > len(rollout.table):
            return False
        actor = first, len(fragment.heads)
        tails = self._tails.get(actor, np.full_like(fragment.heads, NO_ROW))
        rows = rollout.extend(fragment.columns, first, fragment.carried, tails)
        self._tails[actor] = np.append(rows, NO_ROW)[fragment.heads]  # NO_ROW picks the last.
        rollout.hindsight |= {int(rows[row]): goals for row, goals in fragment.hindsight.items()}
        self._episodes += [e._replace(trajectory=e.trajectory + first) for e in fragment.episodes]
        for phase, seconds in fragment.seconds.items():
            self._actor_seconds[phase] += seconds
        self._queued += fragment.queued
        return True

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_seconds(self) -> dict[str, float]:
        """The time spent waiting for actors, split among the phases as their own time was."""
        actor_seconds, self._actor_seconds = (
            self._actor_seconds,
            dict.fromkeys(COLLECTION_PHASES, 0.0),
        )
        scale, self.waited = self.waited / (sum(actor_seconds.values()) or math.inf), 0.0
        actor_seconds[QUEUED], self._queued = self._queued, 0.0
        return {phase: seconds * scale for phase, seconds in actor_seconds.items()}
