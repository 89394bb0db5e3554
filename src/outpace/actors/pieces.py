"""Pieces of rollouts, as actors ship them, and how the trainer joins them up again."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from outpace.collect import PHASES, Collector, Episode
from outpace.jit import Array
from outpace.policies.contract import Network
from outpace.rollout import NO_ROW, Rollout
from outpace.workers.faults import Streak


class Piece(NamedTuple):
    columns: list[Array]
    carried: Array  # For each stream, the row that was the last of the piece before,
    heads: Array  # and the row that will begin the next.
    hindsight: dict[int, dict[str, Any]]
    steps: int
    episodes: list[Episode]
    seconds: dict[str, float]
    is_spent: bool  # Every copy waits to be recycled.

    @classmethod
    def of(cls, collector: Collector, steps: int, is_fresh: bool) -> Piece:
        """A fresh one continues nothing that the trainer has."""
        carried = np.full_like(collector.carried, NO_ROW) if is_fresh else collector.carried
        return cls(
            collector.rollout.used(), carried, collector.heads, collector.rollout.hindsight, steps,
            collector.take_episodes(), collector.take_seconds(), is_spent=collector.halt,
        )  # fmt: skip

    def note_ending(self, streak: Streak, copies: int) -> None:
        """Copies step in turn, so an episode's length says when a first one would have ended."""
        for episode in self.episodes[: 2 * len(self.heads)]:
            if episode.is_last:
                streak.note_ending(episode.length * copies)


class Joiner:
    """Each actor's pieces must come in the order that it made them."""

    def __init__(self, network: Network, overlap: bool) -> None:
        self.waited = 0.0  # Its owner adds the time that it spends on getting pieces.
        self._network = network
        self._rollouts = deque(Rollout(network.spec, 0) for _ in range(1 + overlap))
        self._tails: dict[Hashable, Array] = {}  # Each stream's last row, by its actor's place.
        self._episodes: list[Episode] = []
        self._actors_seconds = dict.fromkeys(PHASES, 0.0)

    def begin(self, capacity: int) -> Rollout:
        self._rollouts.rotate()
        if len(self._rollouts[0].table) < capacity:
            self._rollouts[0] = Rollout(self._network.spec, capacity, self._network.memory)
        rollout = self._rollouts[0]
        rollout.size, rollout.hindsight, rollout.newcomers, self._tails = 0, {}, [], {}
        return rollout

    def add(self, piece: Piece, first_copy: int) -> bool:
        """False if there is no room for it."""
        rollout, first = self._rollouts[0], first_copy * self._network.spec.agents
        if rollout.size + len(piece.columns[0]) > len(rollout.table):
            return False
        place = first, len(piece.heads)
        tails = self._tails.get(place, np.full_like(piece.heads, NO_ROW))
        places = rollout.extend(piece.columns, first, piece.carried, tails)
        self._tails[place] = np.append(places, NO_ROW)[piece.heads]  # NO_ROW picks the last.
        rollout.hindsight |= {int(places[row]): goals for row, goals in piece.hindsight.items()}
        self._episodes += [e._replace(stream=e.stream + first) for e in piece.episodes]
        for phase, seconds in piece.seconds.items():
            self._actors_seconds[phase] += seconds
        return True

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_seconds(self) -> dict[str, float]:
        """The time spent waiting for actors, split as theirs was."""
        theirs, self._actors_seconds = self._actors_seconds, dict.fromkeys(PHASES, 0.0)
        scale, self.waited = self.waited / (sum(theirs.values()) or math.inf), 0.0
        return {phase: seconds * scale for phase, seconds in theirs.items()}
