"""Return estimators over a rollout's linked rows."""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import NO_ROW
from outpace.utils.jit import Array, kernel


def advantages(
    table: Array, values: Array, gamma: float, gae_lambda: float, reward_clip: float
) -> Array:
    """Generalised advantage estimates (GAE) for the rows that `values` covers."""
    return v_trace(table, values, np.ones(len(values)), gamma, gae_lambda, reward_clip)[1]


@kernel
def v_trace(
    table: Array, values: Array, ratio: Array, gamma: float, trace: float, reward_clip: float
) -> tuple[Array, Array]:
    """V-trace's targets for the critic, and each step's advantage before its ratio is applied.

    `ratio` is the current policy's probability over the acting one's, clipped at 1.
    A row with no successor gets no advantage, which ends the sum there and leaves its value as the
    bootstrap. So a time limit, a rollout's edge and a lost trajectory need no case of their own.
    """
    target, advantage = np.empty(len(values), np.float64), np.zeros(len(values), np.float64)
    for row in range(len(values) - 1, -1, -1):
        successor, target[row] = table[row]["successor"], values[row]
        if successor == NO_ROW:
            continue
        gain = min(max(table[row]["reward"], -reward_clip), reward_clip)
        if not table[row]["terminated"]:
            gain += gamma * (values[successor] + trace * (target[successor] - values[successor]))
        advantage[row] = gain - values[row]
        target[row] += ratio[row] * advantage[row]
    return target, advantage
