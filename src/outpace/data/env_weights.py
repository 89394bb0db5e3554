"""Weight the steps so that each env instance counts the same, however fast it is.

The idea is from Habitat's variable experience rollout (arXiv 2210.05064). Here an instance's speed
is measured over many rollouts, so one that has just been resetting does not count as slow.
"""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import Rollout

_DECAY = 0.95  # The share of the step counts that is kept from one rollout to the next.
_MAX_WEIGHT = 16.0  # With more, a few steps of a very slow instance would make the update noisy.


class EnvWeights:
    def __init__(self, instances: int) -> None:
        self._counts = np.zeros(instances)

    def weigh(self, rollout: Rollout) -> None:
        instances = rollout["trajectory"] // rollout.spec.agents
        known = max(len(self._counts), instances.max() + 1, max(rollout.newcomers, default=0) + 1)
        counts = np.bincount(instances[rollout.steps()], minlength=known)
        self._counts = np.pad(self._counts, (0, known - len(self._counts)))
        # An instance that has just joined, or is back from a lost node, starts with the mean count.
        is_new = np.isin(np.arange(known), rollout.newcomers)
        if (others := self._counts[~is_new & (counts > 0)]).size:
            self._counts[is_new] = others.mean()
        self._counts = _DECAY * self._counts + counts
        even_share = self._counts.mean()
        weights = even_share / np.maximum(self._counts, even_share / _MAX_WEIGHT)
        rollout["weight"][:] = (weights * counts.sum() / (weights @ counts))[instances]
