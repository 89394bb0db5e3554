"""Draw places in proportion to their priorities, from a tree of sums."""

from __future__ import annotations

import numpy as np

from outpace.utils.jit import Array, kernel


class Priorities:
    def __init__(self, places: int) -> None:
        self._first_leaf = 1 << max(1, places - 1).bit_length()
        self._sums = np.zeros(2 * self._first_leaf)  # Node i is the sum of nodes 2i and 2i + 1.

    @property
    def total(self) -> float:
        return float(self._sums[1])

    def __getitem__(self, places: Array) -> Array:
        return np.asarray(self._sums[self._first_leaf + places])

    def __setitem__(self, places: Array, priorities: Array | float) -> None:
        _set(self._sums, self._first_leaf + places, np.zeros(len(places)) + priorities)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """One from each of `count` equal slices of the total. Never one whose priority is zero."""
        marks = (np.arange(count) + rng.random(count)) * (self.total / count)
        return _find(self._sums, marks) - self._first_leaf


@kernel
def _set(sums: Array, leaves: Array, priorities: Array) -> None:
    for i in range(len(leaves)):
        sums[leaves[i]] = priorities[i]
        node = leaves[i] // 2
        while node:
            sums[node] = sums[2 * node] + sums[2 * node + 1]  # Afresh, so that no error builds up.
            node //= 2


@kernel
def _find(sums: Array, marks: Array) -> Array:
    leaves = np.empty(len(marks), np.int64)
    for i in range(len(marks)):
        node, mark = 1, marks[i]
        while 2 * node < len(sums):
            node *= 2
            if mark >= sums[node] and sums[node + 1] > 0:
                mark -= sums[node]
                node += 1
        leaves[i] = node
    return leaves
