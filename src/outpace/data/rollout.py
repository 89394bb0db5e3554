"""A rollout as flat columns: one row for each observation, linked along its trajectory.

A row that has a successor is a step: an action was taken and its reward is known. A row without
one only holds an observation: the last of an episode, one to bootstrap from, or an old frame.
That rule covers time limits, envs that step at different speeds, and agents that come and go.
A successor always comes after its row.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace.utils.jit import Array
from outpace_worker.envs.slots import Observations
from outpace_worker.spec import Spec

NO_ROW = -1

ROW = np.dtype(
    [
        ("reward", np.float64),  # For this row's action, in the env's units.
        ("log_prob", np.float64),  # Of the unclipped action, under the policy that chose it.
        ("version", np.int64),  # Of that policy.
        ("trajectory", np.int32),
        ("successor", np.int32),
        ("previous", np.int32),  # The frame before; the row itself where there is none.
        ("weight", np.float32),  # Of this step in the loss.
        ("terminated", np.bool_),  # The episode ended, so the successor's value is zero.
        ("truncated", np.bool_),  # The episode was cut short; the successor keeps its value.
        ("start", np.bool_),  # The first observation of an episode.
    ],
    align=True,
)


class Rollout:
    """Rows from `size` on are unused, and may hold anything."""

    def __init__(self, spec: Spec, capacity: int, rnn_size: int = 0) -> None:
        self.spec = spec
        self.size = 0
        self.table = np.zeros(capacity, ROW)
        self.observations = Observations(spec, capacity)  # Raw. Each frame is stored once.
        self.actions = np.zeros((capacity, spec.action_size), np.float32)  # In the policy's units.
        # In the env's units. It is NaN where there is none.
        self.expert_actions = np.zeros((capacity, spec.has_expert * spec.action_size))
        self.invalid_actions = self.observations.invalid_actions
        self.rnn_state = np.zeros((capacity, rnn_size), np.float32)  # After this row.
        self.hindsight: dict[int, dict[str, Any]] = {}  # Other goals, by an episode's last row.
        self.newcomers: list[int] = []  # Env instances whose Ray actor has just joined or rejoined.

    def __getitem__(self, column: str) -> Array:
        return self.table[column][: self.size]

    @property
    def columns(self) -> list[Array]:
        own = self.table, self.actions, self.expert_actions, self.rnn_state
        return [*own, *self.observations.arrays]

    def steps(self) -> Array:
        """The rows that can be learnt from."""
        return np.flatnonzero(self["successor"] != NO_ROW)

    def frames(self, rows: Array, depth: int | None = None) -> Array:
        """For each row, the rows of its stacked frames, oldest first."""
        stack = [rows]
        for _ in range((depth or self.spec.frame_stack) - 1):
            stack.append(self.table["previous"][stack[-1]])
        return np.stack(stack[::-1], axis=1)

    def rnn_state_before(self, rows: Array) -> Array:
        """The GRU's state before these rows. An episode begins with zeros."""
        previous = self.table["previous"][rows]
        return np.where((previous != rows)[:, None], self.rnn_state[previous], np.float32(0))

    def labels(self) -> Array:
        """The expert's actions, with NaN for those that the mask forbids."""
        spec, actions = self.spec, self.expert_actions[: self.size].copy()
        rows = np.flatnonzero(~np.isnan(actions[:, 0]))
        firsts = np.cumsum([0, *spec.branches])[:-1] - np.array(spec.branch_lows)
        choices = (actions[rows, spec.continuous_size :] + firsts).astype(np.int64)
        actions[rows[self.invalid_actions[rows[:, None], choices].any(axis=1)]] = np.nan
        return actions

    def begin_with(self, source: Rollout, rows: Array) -> None:
        """Start again with these rows of `source`, after the earlier frames that they need."""
        depth = max(self.spec.frame_stack, 2 if self.rnn_state.shape[1] else 1)
        if depth > 1:
            rows = np.concatenate([np.setdiff1d(source.frames(rows, depth), rows), rows])
        self.hindsight = {}
        self.size = len(rows)
        indices = np.arange(self.size, dtype=np.int32)
        new_index = np.full(len(source.table), NO_ROW, np.int32)
        new_index[rows] = indices
        for column, source_column in zip(self.columns, source.columns, strict=True):
            column[: self.size] = source_column[rows]
        previous = new_index[self["previous"]]
        self["previous"][:] = np.where(previous == NO_ROW, indices, previous)
        self["successor"][:] = NO_ROW

    def used(self) -> list[Array]:
        return [column[: self.size] for column in self.columns]

    def extend(
        self, fragment: list[Array], first_trajectory: int, carried: Array, tails: Array
    ) -> Array:
        """Append the `used` columns of another rollout, and return where each of its rows went.

        For each trajectory, `carried` is the fragment's first row, and `tails` is that same row in
        this rollout. The two are merged, so that returns continue from one fragment to the next.
        """
        table = fragment[0]
        is_merged = (carried != NO_ROW) & (tails != NO_ROW)
        is_new = ~is_merged[table["trajectory"]]
        is_new[carried.max() + 1 :] = True
        indices = np.where(is_new, self.size + np.cumsum(is_new) - 1, NO_ROW)
        merged = indices[carried[is_merged]] = tails[is_merged]
        rows, older = np.flatnonzero(indices != NO_ROW), self.table["previous"][merged]
        at = indices[rows]
        for column, source_column in zip(self.columns, fragment, strict=True):
            column[at] = source_column[rows]
        successor = table["successor"][rows]
        self.table["successor"][at] = np.where(successor == NO_ROW, NO_ROW, indices[successor])
        self.table["previous"][at] = indices[table["previous"][rows]]
        self.table["previous"][merged] = older
        self.table["trajectory"][at] += first_trajectory
        self.size += int(is_new.sum())
        return indices

    @staticmethod
    def row_bytes(spec: Spec, rnn_size: int = 0) -> int:
        return sum(column.nbytes for column in Rollout(spec, 1, rnn_size).columns)


def rows_needed(steps: int, trajectories: int, frame_stack: int, endings: int) -> int:
    """Rows for the steps, final observations, rows carried over, and one more step of each env."""
    return steps + endings + trajectories * (frame_stack + 5)
