"""Return estimators over a rollout's linked rows."""

from __future__ import annotations

import numpy as np

from outpace.jit import Array, kernel
from outpace.rollout import NO_ROW


@kernel
def advantages(
    table: Array, values: Array, gamma: float, gae_lambda: float, reward_clip: float
) -> Array:
    """Generalised advantage estimates for the rows that `values` covers.

    A row with no successor gets zero, which ends the sum there and leaves its value as the
    bootstrap. So a time limit, a rollout's edge and a lost stream need no case of their own.
    """
    advantage = np.zeros(len(values), np.float64)
    for row in range(len(values) - 1, -1, -1):
        successor = table[row]["successor"]
        if successor == NO_ROW:
            continue
        target = min(max(table[row]["reward"], -reward_clip), reward_clip)
        if not table[row]["terminated"]:
            target += gamma * (values[successor] + gae_lambda * advantage[successor])
        advantage[row] = target - values[row]
    return advantage
