"""How Animal-AI's player numbers its arenas and picks the next (`TrainingArena.cs`)."""

import random
import re
from typing import NamedTuple


class Arena(NamedTuple):
    limit: int
    merges: bool
    starts: list
    food: complex


def _arena(text):
    """The arena's first item is the Agent, and its second is the food."""
    agent, food = (
        [complex(float(x), float(z)) for x, z in re.findall(r"x: *([-\d.]+).*?z: *([-\d.]+)", item)]
        for item in text.split("!Item")[1:3]
    )
    limit = int(re.search(r"timeLimit: *(\d+)", text)[1])
    return Arena(limit, "mergeNextArena: true" in text, agent, food[0])


class Arenas:
    def __init__(self, text):
        self._by_id, self._id = {}, None
        self._is_random = "randomizeArenas: true" in text
        parts = re.split(r"(-?\d+): !Arena\s", text)[1:]
        for id, body in zip(map(int, parts[::2]), parts[1::2], strict=True):
            is_free = id >= 0 and id not in self._by_id
            self._by_id[id if is_free else max(self._by_id, default=-1) + 1] = _arena(body)

    def begin_episode(self):
        first = 0 if 0 in self._by_id else 1
        if self._is_random:
            merged = {id + 1 for id, arena in self._by_id.items() if arena.merges}
            self._id = random.choice(sorted(self._by_id.keys() - merged - {self._id}))
        elif self._id is None:
            self._id = first
        else:
            while self._by_id[self._id].merges:
                self._id += 1
            self._id = self._id + 1 if self._id + 1 in self._by_id else first
        return self._by_id[self._id]

    def merge(self):
        self._id += 1
        return self._by_id[self._id]
