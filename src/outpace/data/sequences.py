"""Put a rollout's rows in the orders that a recurrent network needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outpace.data.rollout import Rollout
from outpace.utils.jit import Array


class Packed(NamedTuple):
    """Sequences side by side, the longest first, as PyTorch's `PackedSequence` has them."""

    rows: Array  # Every sequence's first, then every second, and so on.
    widths: Array  # How many have a first row, how many a second.

    @property
    def firsts(self) -> Array:
        return self.rows[: self.widths[0]]


def along_trajectories(rollout: Rollout, rows: Array) -> Array:
    """These ascending rows, reordered so that each is followed by its successor."""
    return rows[np.argsort(rollout["trajectory"][rows], kind="stable")]


def shuffled_in_chunks(
    rollout: Rollout, longest: int, epochs: int, rng: np.random.Generator
) -> Array:
    """For each epoch all steps, in shuffled chunks that follow one episode each."""
    rows = along_trajectories(rollout, rollout.steps())
    firsts, lengths = _sequences(rollout, rows)
    depth = np.arange(len(rows)) - firsts.repeat(lengths)
    chunk = np.cumsum(depth % longest == 0) - 1
    turns = (rng.permutation(chunk[-1] + 1)[chunk] for _ in range(epochs))
    return np.stack([rows[np.argsort(turn, kind="stable")] for turn in turns])


def packed(rollout: Rollout, rows: Array) -> Packed:
    """A sequence runs on for as long as each of these rows is followed by its successor."""
    firsts, lengths = _sequences(rollout, rows)
    by_length = np.argsort(-lengths, kind="stable")
    depth = np.arange(lengths.max())[:, None]
    is_there = depth < lengths[by_length]
    return Packed(rows[(firsts[by_length] + depth)[is_there]], is_there.sum(axis=1))


def _sequences(rollout: Rollout, rows: Array) -> tuple[Array, Array]:
    firsts = np.flatnonzero(np.append(True, rollout["successor"][rows[:-1]] != rows[1:]))
    return firsts, np.diff(firsts, append=len(rows))
