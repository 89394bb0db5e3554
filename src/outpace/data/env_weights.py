"""Weigh steps so that each env copy counts the same, however fast it is.

This is the idea of Habitat's variable experience rollout (arXiv 2210.05064), but by a copy's pace
over many rollouts, not one: a copy that has just been resetting is not a slow one.
"""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import Rollout

_MEMORY = 0.95  # The share of its counts that is kept from one rollout to the next.
_MOST_WEIGHT = 16.0  # Beyond this, a few steps of a very slow copy would make the update noise.


class EnvWeights:
    def __init__(self, instances: int) -> None:
        self._counts = np.zeros(instances)

    def weigh(self, rollout: Rollout) -> None:
        instances = rollout["trajectory"] // rollout.spec.agents
        known = max(len(self._counts), instances.max() + 1, max(rollout.newcomers, default=0) + 1)
        counts = np.bincount(instances[rollout.steps()], minlength=known)
        self._counts = np.pad(self._counts, (0, known - len(self._counts)))
        # A copy that has just joined, or is back from a lost node, is not a slow one.
        is_new = np.isin(np.arange(known), rollout.newcomers)
        if (others := self._counts[~is_new & (counts > 0)]).size:
            self._counts[is_new] = others.mean()
        self._counts = _MEMORY * self._counts + counts
        even_share = self._counts.mean()
        weights = even_share / np.maximum(self._counts, even_share / _MOST_WEIGHT)
        rollout["weight"][:] = (weights * counts.sum() / (weights @ counts))[instances]
