"""A sum tree, for sampling indices in proportion to their priorities."""

from __future__ import annotations

import numpy as np

from outpace.utils.jit import Array, kernel


class Priorities:
    def __init__(self, capacity: int) -> None:
        self._first_leaf = 1 << max(1, capacity - 1).bit_length()
        self._sums = np.zeros(2 * self._first_leaf)  # Node i is the sum of nodes 2i and 2i + 1.

    @property
    def total(self) -> float:
        return float(self._sums[1])

    def __getitem__(self, indices: Array) -> Array:
        return np.asarray(self._sums[self._first_leaf + indices])

    def __setitem__(self, indices: Array, priorities: Array | float) -> None:
        _set(self._sums, self._first_leaf + indices, np.zeros(len(indices)) + priorities)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """One index from each of `count` equal slices of the total. None has a priority of zero."""
        targets = (np.arange(count) + rng.random(count)) * (self.total / count)
        return _find(self._sums, targets) - self._first_leaf


@kernel
def _set(sums: Array, leaves: Array, priorities: Array) -> None:
    for i in range(len(leaves)):
        sums[leaves[i]] = priorities[i]
        node = leaves[i] // 2
        while node:
            sums[node] = sums[2 * node] + sums[2 * node + 1]  # Recomputed, so errors cannot add up.
            node //= 2


@kernel
def _find(sums: Array, targets: Array) -> Array:
    leaves = np.empty(len(targets), np.int64)
    for i in range(len(targets)):
        node, target = 1, targets[i]
        while 2 * node < len(sums):
            node *= 2
            if target >= sums[node] and sums[node + 1] > 0:
                target -= sums[node]
                node += 1
        leaves[i] = node
    return leaves
