"""Put a rollout's rows in the orders that a recurrent network needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outpace.data.rollout import Rollout
from outpace.utils.jit import Array


class Packed(NamedTuple):
    """Sequences side by side, the longest first, as PyTorch's `PackedSequence` has them."""

    rows: Array  # The first row of every sequence, then the second of every one, and so on.
    batch_sizes: Array  # How many sequences have a first row, how many a second, and so on.

    @property
    def first_rows(self) -> Array:
        return self.rows[: self.batch_sizes[0]]


def along_trajectories(rollout: Rollout, rows: Array) -> Array:
    """These ascending rows, reordered so that each is followed by its successor."""
    return rows[np.argsort(rollout["trajectory"][rows], kind="stable")]


def shuffled_in_chunks(
    rollout: Rollout, longest: int, epochs: int, rng: np.random.Generator
) -> Array:
    """For each epoch, all steps in shuffled chunks. A chunk is consecutive steps of one episode."""
    rows = along_trajectories(rollout, rollout.steps())
    firsts, lengths = _sequences(rollout, rows)
    depth = np.arange(len(rows)) - firsts.repeat(lengths)
    chunk = np.cumsum(depth % longest == 0) - 1
    ranks = (rng.permutation(chunk[-1] + 1)[chunk] for _ in range(epochs))
    return np.stack([rows[np.argsort(rank, kind="stable")] for rank in ranks])


def packed(rollout: Rollout, rows: Array) -> Packed:
    """Pack these rows. A sequence ends where the next row is not the successor."""
    firsts, lengths = _sequences(rollout, rows)
    by_length = np.argsort(-lengths, kind="stable")
    depth = np.arange(lengths.max())[:, None]
    exists = depth < lengths[by_length]
    return Packed(rows[(firsts[by_length] + depth)[exists]], exists.sum(axis=1))


def _sequences(rollout: Rollout, rows: Array) -> tuple[Array, Array]:
    firsts = np.flatnonzero(np.append(True, rollout["successor"][rows[:-1]] != rows[1:]))
    return firsts, np.diff(firsts, append=len(rows))
