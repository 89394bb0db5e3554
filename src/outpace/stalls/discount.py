"""Test whether the discount makes worse episodes look better."""

from __future__ import annotations

import math

import numpy as np

from outpace.stalls.recent_steps import RecentSteps
from outpace.utils.jit import Array

_MIN_EPISODES = 8
_CLEAR_ERRORS = 5.0  # The test is repeated many times in a run, so it must be strict.
_MAX_DOUBLINGS = 10


def gamma_that_agrees(recent: RecentSteps, gamma: float) -> float | None:
    """If discounted returns fall as true returns rise, a discount at which they no longer do."""
    rewards = recent.column("reward")
    if rewards.min() == rewards.max():
        return None
    order, starts = recent.by_episode()
    stops = np.append(starts[1:], len(order))
    has_ended = (recent.column("terminated") | recent.column("truncated"))[order[stops - 1]]
    is_whole = recent.column("start")[order[starts]] & has_ended
    if is_whole.sum() < _MIN_EPISODES:
        return None
    ages = np.arange(len(order)) - np.repeat(starts, stops - starts)

    def returns(discount: float) -> Array:
        return np.asarray(np.add.reduceat(rewards[order] * discount**ages, starts)[is_whole])

    true_returns = returns(1.0)
    if _agreement(returns(gamma), true_returns) > -_CLEAR_ERRORS:
        return None
    for _ in range(_MAX_DOUBLINGS):
        gamma = _doubled(gamma)
        if _agreement(returns(gamma), true_returns) > 0:
            break
    return _doubled(gamma)  # Once more, since a tie would be learnt slowly.


def early_reward(recent: RecentSteps, steps: int) -> float | None:
    """The mean sum of an episode's first so many rewards, if enough recent episodes show it."""
    order, starts = recent.by_episode()
    is_known = recent.column("start")[order[starts]] & (np.diff(starts, append=len(order)) >= steps)
    if is_known.sum() < _MIN_EPISODES / 2:
        return None
    rows = order[starts[is_known, None] + np.arange(steps)]
    return float(recent.column("reward")[rows].sum(axis=1).mean())


def _doubled(gamma: float) -> float:
    """The discount whose horizon is twice as long."""
    return round((1 + gamma) / 2, 9)


def _agreement(one: Array, other: Array) -> float:
    """The correlation, in standard errors. It is 0 if either varies only by rounding."""
    if any(np.ptp(each) <= 1e-9 * np.abs(each).max() for each in (one, other)):
        return 0.0
    correlation = float(np.corrcoef(one, other)[0, 1])
    return correlation * math.sqrt((len(one) - 2) / (1 - correlation**2 + 1e-9))
