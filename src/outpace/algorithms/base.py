"""What a learner is to the training loop."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array
from outpace_worker.errors import OutpaceError


class Learner(Protocol):
    def observe(self, rollout: Rollout) -> None:
        """Take in experience. The rollout must stay as it is until `step` has returned."""

    def step(self, rate_scale: float) -> dict[str, float]:
        """Learn from what was observed, at this share of the learning rate. Returns metrics."""

    def snapshot(self) -> Snapshot:
        """A copy that later learning leaves alone."""

    def state(self) -> dict[str, Array]:
        """All that `restore` needs beside a snapshot, to go on as if never stopped."""

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        """Continue from a snapshot; with no state, with a fresh optimiser."""


def require_finite(metrics: Array) -> Array:
    if not np.isfinite(metrics).all():
        raise OutpaceError(
            "Learning diverged: a loss or a gradient is no longer finite. Lower learning_rate, "
            "and keep normalize on if observations or rewards are large."
        )
    return metrics
