"""Proximal policy optimisation (arXiv 1707.06347). Its loss is in each on-policy back end."""

from __future__ import annotations

import math

import numpy as np

from outpace.algorithms.on_policy import Batch, Update
from outpace.data.returns import advantages
from outpace.data.sequences import shuffled_in_chunks
from outpace.utils.jit import Array

# A step chosen by an older policy counts at most this many times over.
_MOST_IMPORTANCE = 2.0


def ppo(update: Update) -> dict[str, float]:
    config, rollout, rows = update.config, update.rollout, update.rows
    values = update.values()
    log_prob, importance = _against_the_present(update)

    def gae(reward_clip: float) -> tuple[Array, Array]:
        advantage = advantages(rollout.table, values, config.gamma, config.gae_lambda, reward_clip)
        return values + advantage, advantage

    returns, advantage = update.estimate(gae)
    if rollout.memory.shape[1]:
        order = shuffled_in_chunks(rollout, config.memory_steps, config.epochs, update.rng)
    else:
        order = update.rng.permuted(np.tile(rows, (config.epochs, 1)), axis=1)
    minibatches = math.ceil(len(rows) / config.minibatch)
    batch = Batch(
        order=order,
        # Even parts, so that no step is dropped and no minibatch is a noisy remnant.
        edges=np.arange(minibatches + 1, dtype=np.int64) * len(rows) // minibatches,
        log_prob=log_prob,
        target=update.critic_targets(returns),
        advantage=update.standardized(advantage),
        weight=rollout["weight"] * importance,
    )
    return update.fit(batch, values, returns)


def _against_the_present(update: Update) -> tuple[Array, Array]:
    """Each row's log-probability under the present policy, and its ratio to the acting one's.

    Clipping around the acting policy would pull the update back toward it. So the clip is
    around the present one, and the ratio makes up the difference (arXiv 2110.00641).
    """
    rollout, rows, lag = update.rollout, update.rows, update.lag
    log_prob, importance = rollout["log_prob"].copy(), np.ones(rollout.size)
    old = rows if update.backend.recompute_log_probs else rows[lag > 0]
    if len(old):
        present = update.backend.log_probs(old)
        importance[old] = np.exp(np.minimum(present - log_prob[old], math.log(_MOST_IMPORTANCE)))
        importance[rows[lag > update.config.max_policy_lag]] = 0.0
        log_prob[old] = present
    return log_prob, importance
