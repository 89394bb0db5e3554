"""Test whether the observation hides something that earlier observations would show.

Two small regressions predict rewards from the observation and the action. Only the second also
sees the episode's past. If the observation holds the whole state, the past cannot help.
"""

from __future__ import annotations

import numpy as np
from scipy.signal import lfilter

from outpace.data.normalize import Normalizer
from outpace.stalls.recent_steps import RecentSteps
from outpace.utils.jit import Array

_MIN_STEPS = 4000
_MAX_WIDTH = 32  # Wider inputs are projected down to this.
_FEATURES = 256
_RIDGE = 1e-3
_HORIZON, _DISCOUNT = 20, 0.9  # Of the short return, which is predicted besides the reward.
_PAST_DECAY = 0.9
_MIN_UNEXPLAINED = 0.1  # If the observation alone explains more, nothing much is hidden.
_RARE = 0.005  # Rarer rewards are clipped, or a few of them would decide the test by chance.
_MIN_VARYING = 200  # Steps. If a target's variance comes from fewer, so would the test's result.
_LAGS = (2, 3, 4)
_TEST_BLOCK = 256  # Every fourth run of this many steps is held out.


def share_explained_by_the_past(recent: RecentSteps, normalizer: Normalizer) -> float:
    """The share of the first regression's error that the second one removes, on held-out steps."""
    vectors, actions = recent.vectors(), recent.actions()
    if len(recent) < _MIN_STEPS or recent.spec.images or not vectors.size or not actions.size:
        return 0.0
    rng = np.random.default_rng(0)
    order, starts = recent.by_episode()
    rewards, is_terminal = recent.column("reward")[order], recent.column("terminated")[order]
    rewards = rewards.clip(*np.quantile(rewards, [_RARE, 1 - _RARE]))
    obs = _narrow(normalizer.stacked_inputs(vectors[order, None]), rng)
    action = _narrow(_encoded(actions[order], recent.spec.branches), rng)

    episodes = np.split(np.arange(len(obs)), starts[1:])
    past = np.concatenate([_past(obs[rows]) for rows in episodes])
    returns = np.concatenate([_short_returns(rewards[r], is_terminal[r[-1]]) for r in episodes])

    now, shares = np.hstack([obs, action]), [0.0]
    for target in (rewards, returns):
        rows = np.flatnonzero(~np.isnan(target))
        if len(rows) < _MIN_STEPS / 2 or _count_varying(target[rows]) < _MIN_VARYING:
            continue
        alone = _unexplained(now[rows], target[rows], rng)
        # One part of the past at a time, since many useless inputs would hide a useful one.
        for part in range(past.shape[1]) if alone > _MIN_UNEXPLAINED else ():
            inputs = np.hstack([now, _standardized(past[:, part])])[rows]
            shares.append(1 - _unexplained(inputs, target[rows], rng) / min(alone, 1.0))
    return max(shares)


def _past(obs: Array) -> Array:
    """For each step: its change, a mean of earlier steps, the first step, and recent ones."""
    change = np.diff(obs, axis=0, prepend=obs[:1])
    earlier = lfilter([0, 1 - _PAST_DECAY], [1, -_PAST_DECAY], obs, axis=0)
    lagged = (obs[np.maximum(np.arange(len(obs)) - lag, 0)] for lag in _LAGS)
    return np.stack([change, earlier, np.broadcast_to(obs[0], obs.shape), *lagged], axis=1)


def _count_varying(values: Array) -> float:
    """The effective number of values that make up the variance."""
    squares = _standardized(values).astype(np.float64) ** 2
    return float(squares.sum() ** 2 / (squares @ squares + 1e-12))


def _short_returns(rewards: Array, is_terminated: bool) -> Array:
    """NaN where the steps that follow are unknown."""
    padded = np.concatenate([rewards, np.full(_HORIZON - 1, 0.0 if is_terminated else np.nan)])
    return np.correlate(padded, _DISCOUNT ** np.arange(_HORIZON))


def _unexplained(inputs: Array, target: Array, rng: np.random.Generator) -> float:
    """The held-out error of ridge regression on random features, over the target's variance."""
    weights = rng.standard_normal((inputs.shape[1], _FEATURES), np.float32) / inputs.shape[1] ** 0.5
    features = np.maximum(inputs @ weights + rng.standard_normal(_FEATURES, np.float32), 0)
    features, target = features - features.mean(0), _standardized(target)
    is_test = np.arange(len(inputs)) // _TEST_BLOCK % 4 == 3
    train = features[~is_test]
    gram = train.T @ train + _RIDGE * len(train) * np.eye(_FEATURES)
    errors = features[is_test] @ np.linalg.solve(gram, train.T @ target[~is_test]) - target[is_test]
    return float(np.mean(errors**2) / max(np.var(target[is_test]), 0.5))


def _encoded(actions: Array, branches: list[int]) -> Array:
    continuous = actions.shape[1] - len(branches)
    picks = zip(actions.T[continuous:], branches, strict=True)
    return np.hstack([actions[:, :continuous], *(p[:, None] == np.arange(n) for p, n in picks)])


def _narrow(values: Array, rng: np.random.Generator) -> Array:
    if values.shape[1] > _MAX_WIDTH:
        values = values @ rng.standard_normal((values.shape[1], _MAX_WIDTH), np.float32)
    return _standardized(values)


def _standardized(values: Array) -> Array:
    return np.asarray((values - values.mean(0)) / (values.std(0) + 1e-12), np.float32)
