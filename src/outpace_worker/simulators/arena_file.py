"""An arena file of Animal-AI as plain data, and the order in which the player takes its arenas."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

SIDE = 40.0
RANDOM = -1.0  # The player chooses this value, and does not report its choice.
_START_TOLERANCE = 1.0


class Item(NamedTuple):
    name: str
    x: float
    z: float
    width: float
    depth: float
    degrees: float  # Clockwise.
    colour: tuple[int, ...] | None


class Arena(NamedTuple):
    entry: int  # The arena's position in the file.
    pass_mark: float
    merges: bool  # Whether the episode continues in the next arena once this one is completed.
    agents: int
    starts: tuple[tuple[float, float], ...]  # Each x and z at which an agent may start.
    items: tuple[Item, ...]  # Only the items whose position is known.

    def may_start_at(self, position: Any) -> bool:
        return not self.starts or any(
            all(
                expected < 0 or abs(expected - actual) < _START_TOLERANCE
                for expected, actual in zip(start, position[::2])
            )
            for start in self.starts
        )


class ArenaFile(NamedTuple):
    """The arenas of a file, renumbered from 0 so that the player takes them in a known order.

    The player never reports which arena it is in, so Outpace does any shuffling itself.
    """

    name: str
    fragments: tuple[str, ...]  # The text before each arena's number, and after the last.
    arenas: tuple[Arena, ...]  # In the order of play.
    is_random: bool

    @property
    def text(self) -> str:
        """The file's text, as the player receives it."""
        numbers = {arena.entry: number for number, arena in enumerate(self.arenas)}
        return "".join(
            f"{fragment}{numbers.get(index, '')}" for index, fragment in enumerate(self.fragments)
        )

    @property
    def firsts(self) -> list[int]:
        """The arenas in which an episode can begin."""
        return [0] + [index + 1 for index, arena in enumerate(self.arenas[:-1]) if not arena.merges]

    def shuffled(self, seed: int) -> ArenaFile:
        """Shuffle the arenas, keeping merged ones together."""
        edges = [*self.firsts, len(self.arenas)]
        groups = [self.arenas[start:stop] for start, stop in zip(edges, edges[1:])]
        random.Random(seed).shuffle(groups)
        return self._replace(arenas=sum(groups, ()))

    def next_start(self, last: int, position: Any) -> int:
        """Return the arena after `last`. The agent's start position corrects a wrong count."""
        in_order = sorted(self.firsts, key=lambda index: index <= last)
        return next(
            (index for index in in_order if self.arenas[index].may_start_at(position)), in_order[0]
        )
