"""IMPALA (arXiv 1802.01561): one gradient step on each whole rollout, corrected by V-trace."""

from __future__ import annotations

from functools import partial

import numpy as np

from outpace.algorithms.on_policy import Batch, Update
from outpace.data.returns import v_trace
from outpace.data.sequences import along_trajectories


def impala(update: Update) -> dict[str, float]:
    """With more than one epoch, each finds its ratios and its targets afresh."""
    return [_gradient_step(update) for _ in range(update.config.epochs)][-1]


def _gradient_step(update: Update) -> dict[str, float]:
    config, rollout, rows = update.config, update.rollout, update.rows
    values = update.values()
    log_prob, ratio = np.zeros(rollout.size), np.zeros(rollout.size)
    log_prob[rows] = update.backend.log_probs(rows)
    ratio[rows] = np.exp(np.minimum(log_prob[rows] - rollout["log_prob"][rows], 0.0))
    weight = rollout["weight"].astype(np.float64)
    stale = rows[update.lag > config.max_policy_lag]
    ratio[stale] = weight[stale] = 0.0

    returns, advantage = update.estimate(
        partial(v_trace, rollout.table, values, ratio, config.gamma, config.gae_lambda)
    )
    batch = Batch(
        order=along_trajectories(rollout, rows)[None],
        edges=np.array([0, len(rows)], np.int64),
        log_prob=log_prob,  # The present policy's, so that nothing is clipped.
        target=update.critic_targets(returns),
        advantage=ratio * update.standardized(advantage),
        weight=weight,
    )
    metrics = update.fit(batch, values, returns)
    del metrics["approx_kl"], metrics["clip_fraction"]
    return metrics | {"importance": float(ratio[rows].mean())}
