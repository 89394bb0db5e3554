"""The last few rollouts as one, so that an on-policy update can learn from them again."""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import NO_ROW, Rollout
from outpace.utils.jit import Array


class RecentRollouts:
    def __init__(self, count: int) -> None:
        self._count = count
        self._joined: Rollout | None = None
        self._sizes: list[int] = []  # The newest first.

    def clear(self) -> None:
        self._joined, self._sizes = None, []

    def add(self, rollout: Rollout) -> Rollout:
        """Return this rollout's rows, at the same places, followed by the earlier ones'."""
        self._sizes = [rollout.size, *self._sizes][: self._count]
        if self._count == 1:
            return rollout
        earlier, new = self._joined or rollout, rollout.size
        joined = self._joined = Rollout(rollout.spec, sum(self._sizes), rollout.rnn_state.shape[1])
        joined.size = sum(self._sizes)
        for column, first, rest in zip(joined.columns, rollout.used(), earlier.used(), strict=True):
            column[:new], column[new:] = first, rest[: joined.size - new]
        moved = joined.table[new:]
        moved["successor"] += new * (moved["successor"] != NO_ROW)
        moved["previous"] += new
        moved["trajectory"] += rollout["trajectory"].max() + 1
        return joined

    def ages(self) -> Array:
        """For each row of the last result, how many rollouts have come since its own."""
        return np.repeat(np.arange(len(self._sizes)), self._sizes)
