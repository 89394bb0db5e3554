"""An arena file of Animal-AI as plain data, and the order in which the player takes its arenas."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

SIDE = 40.0
RANDOM = -1.0  # Left to the player, which never says what it chose.
_NEAR = 1.0


class Item(NamedTuple):
    name: str
    x: float
    z: float
    width: float
    depth: float
    degrees: float  # Clockwise.
    colour: tuple[int, ...] | None


class Arena(NamedTuple):
    entry: int  # Its position in the file.
    pass_mark: float
    merges: bool  # Once it is completed, the same episode goes on in the next arena.
    agents: int
    starts: tuple[tuple[float, float], ...]  # Each x and z at which an agent may start.
    items: tuple[Item, ...]  # Those whose place is known.

    def may_start_at(self, position: Any) -> bool:
        return not self.starts or any(
            all(given < 0 or abs(given - seen) < _NEAR for given, seen in zip(start, position[::2]))
            for start in self.starts
        )


class ArenaFile(NamedTuple):
    """The player never says which arena it is in. So it is given them numbered from 0, to take
    in turn, and a random order is drawn here."""

    name: str
    fragments: tuple[str, ...]  # The text before each arena's number, and after the last.
    arenas: tuple[Arena, ...]  # In the order of play.
    is_random: bool

    @property
    def text(self) -> str:
        """As the player is given it."""
        numbers = {arena.entry: number for number, arena in enumerate(self.arenas)}
        return "".join(
            f"{fragment}{numbers.get(at, '')}" for at, fragment in enumerate(self.fragments)
        )

    @property
    def firsts(self) -> list[int]:
        """The arenas in which an episode can begin."""
        return [0] + [at + 1 for at, arena in enumerate(self.arenas[:-1]) if not arena.merges]

    def shuffled(self, seed: int) -> ArenaFile:
        """Merged arenas stay together."""
        edges = [*self.firsts, len(self.arenas)]
        groups = [self.arenas[start:stop] for start, stop in zip(edges, edges[1:])]
        random.Random(seed).shuffle(groups)
        return self._replace(arenas=sum(groups, ()))

    def next_first(self, last: int, position: Any) -> int:
        """Where the episode after arena `last` begins. The agent's start corrects a miscount."""
        in_turn = sorted(self.firsts, key=lambda at: at <= last)
        return next((at for at in in_turn if self.arenas[at].may_start_at(position)), in_turn[0])
