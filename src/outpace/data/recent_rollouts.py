"""The last few rollouts as one, so that an on-policy update can learn from them again."""

from __future__ import annotations

from collections.abc import Sequence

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
        self._joined = joined([rollout, self._joined or rollout], sum(self._sizes))
        return self._joined

    def ages(self) -> Array:
        """For each row of the last result, how many rollouts have come since its own."""
        return np.repeat(np.arange(len(self._sizes)), self._sizes)


def joined(rollouts: Sequence[Rollout], size: int | None = None) -> Rollout:
    """A copy of the rollouts' first `size` rows, one after another, on separate trajectories."""
    size = sum(rollout.size for rollout in rollouts) if size is None else size
    whole = Rollout(rollouts[0].spec, size, rollouts[0].rnn_state.shape[1])
    trajectories = 0
    for rollout in rollouts:
        start, whole.size = whole.size, min(size, whole.size + rollout.size)
        for column, part in zip(whole.columns, rollout.columns, strict=True):
            column[start : whole.size] = part[: whole.size - start]
        moved = whole.table[start : whole.size]
        moved["successor"] += start * (moved["successor"] != NO_ROW)
        moved["previous"] += start
        moved["trajectory"] += trajectories
        trajectories += rollout["trajectory"].max() + 1
    return whole
