"""Copy some rows of a rollout, with one policy's columns, into a rollout of that policy's own."""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import NO_ROW, Rollout
from outpace.utils.jit import Array
from outpace_worker.envs.policies import PolicyColumns


def rows_of_policy(rollout: Rollout, columns: PolicyColumns, rnn_size: int) -> Rollout:
    rows = np.flatnonzero(columns.slots[rollout["trajectory"] % len(columns.slots)])
    return selected(rollout, rows, columns, rnn_size)


def selected(rollout: Rollout, rows: Array, columns: PolicyColumns, rnn_size: int) -> Rollout:
    """`rows` must be in order. A link to any other row is cut."""
    own = Rollout(columns.spec, len(rows), rnn_size)
    copy_observed(rollout, rows, columns, own)
    own.actions[:] = rollout.actions[rows[:, None], columns.actions]
    link(own, rows)
    return own


def copy_observed(source: Rollout, rows: Array, columns: PolicyColumns, target: Rollout) -> None:
    """Copy what acting needs to the first rows of `target`. The links still refer to `source`."""
    size = target.size = len(rows)
    observed, own = source.observations, target.observations
    target.table[:size] = source.table.take(rows)
    own.vector[:size] = observed.vector[rows[:, None], columns.vector]
    own.invalid_actions[:size] = observed.invalid_actions[rows, columns.choices]
    for own_images, images in zip(own.images, observed.images[columns.images], strict=True):
        own_images[:size] = images[rows]
    if width := target.rnn_state.shape[1]:
        target.rnn_state[:size] = source.rnn_state[rows, :width]
    if target.spec.has_expert:
        target.expert_actions[:size] = source.expert_actions[rows[:, None], columns.actions]


def link(copy: Rollout, rows: Array) -> None:
    """Make the links of these copied rows refer to the copy."""
    for name, missing in (("previous", np.arange(len(rows))), ("successor", NO_ROW)):
        found = np.searchsorted(rows, copy[name]).clip(max=len(rows) - 1)
        copy[name][:] = np.where(rows[found] == copy[name], found, missing)
