"""Experience as flat columns: one row for each observation, linked along its stream.

A row that has a successor is a step: an action was taken and its reward is known. A row without
one only holds an observation: the last of an episode, one to bootstrap from, or an old frame.
That rule covers time limits, ragged collection and streams that come and go. A successor always
comes after its row.
"""

from __future__ import annotations

import numpy as np

from outpace.jit import Array
from outpace_worker.slots import Observations
from outpace_worker.spec import Spec

NO_ROW = -1

ROW = np.dtype(
    [
        ("reward", np.float64),  # For this row's action, in the env's units.
        ("log_prob", np.float64),  # Of the unclipped action, under the policy that chose it.
        ("version", np.int64),  # Of that policy.
        ("stream", np.int32),
        ("successor", np.int32),
        ("previous", np.int32),  # The frame before; the row itself where there is none.
        ("weight", np.float32),  # Of this step in the loss.
        ("terminated", np.bool_),  # The successor is worth nothing.
        ("truncated", np.bool_),  # The episode was cut short; the successor keeps its value.
        ("start", np.bool_),  # The first observation of an episode.
    ],
    align=True,
)


class Rollout:
    """Rows from `size` on are unused, and may hold anything."""

    def __init__(self, spec: Spec, capacity: int, masked: bool = False) -> None:
        self.spec = spec
        self.size = 0
        self.table = np.zeros(capacity, ROW)
        self.observations = Observations(spec, capacity)  # Raw, and each frame once.
        self.actions = np.zeros((capacity, spec.action_size), np.float32)  # In the policy's units.
        # Which choices were allowed. It has no columns when all always are.
        self.masks = np.ones((capacity, sum(spec.branches) if masked else 0), np.bool_)

    def __getitem__(self, column: str) -> Array:
        return self.table[column][: self.size]

    @property
    def columns(self) -> list[Array]:
        return [self.table, self.actions, self.masks, *self.observations.arrays]

    def steps(self) -> Array:
        """The rows that can be learnt from."""
        return np.flatnonzero(self["successor"] != NO_ROW)

    def frames(self, rows: Array) -> Array:
        """For each row, the rows of its stacked frames, oldest first."""
        stack = [rows]
        for _ in range(self.spec.frame_stack - 1):
            stack.append(self.table["previous"][stack[-1]])
        return np.stack(stack[::-1], axis=1)

    def keep(self, rows: Array) -> None:
        """Drop all but these rows, which end up last and in this order, and their older frames."""
        if self.spec.frame_stack > 1:
            rows = np.concatenate([np.setdiff1d(self.frames(rows), rows), rows])
        self.size = len(rows)
        places = np.arange(self.size, dtype=np.int32)
        new_place = np.full(len(self.table), NO_ROW, np.int32)
        new_place[rows] = places
        for column in self.columns:
            column[: self.size] = column[rows]
        previous = new_place[self["previous"]]
        self["previous"][:] = np.where(previous == NO_ROW, places, previous)
        self["successor"][:] = NO_ROW

    @staticmethod
    def row_bytes(spec: Spec) -> int:
        return sum(column.nbytes for column in Rollout(spec, 1).columns)
