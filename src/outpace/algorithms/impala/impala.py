"""IMPALA's update: one gradient step on the whole rollout, with V-trace to correct for lag."""

from __future__ import annotations

import numpy as np

from outpace.algorithms.on_policy import (
    Experience,
    explained_variance,
    returns_and_advantages,
    standardized,
)
from outpace.algorithms.on_policy_backend import Batch, OnPolicyBackend
from outpace.algorithms.ppo.ppo import PPO_LOSS
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.sequences import along_trajectories


def update(
    backend: OnPolicyBackend,
    experience: Experience,
    config: Config,
    learning_rate: float,
    rng: np.random.Generator,
) -> tuple[dict[str, float], Normalizer]:
    rollout, rows, normalizer = experience.rollout, experience.rows, experience.normalizer
    stale = rows[experience.lag > config.max_policy_lag]
    for _ in range(config.epochs):  # Each epoch recomputes the ratios and the targets.
        outputs = backend.load_rollout(rollout, experience.acting_normalizer)
        values = normalizer.unscale_values(outputs)
        log_prob, ratio = np.zeros(rollout.size), np.zeros(rollout.size)
        log_prob[rows] = backend.log_probs(rows)
        ratio[rows] = np.exp(np.minimum(log_prob[rows] - rollout["log_prob"][rows], 0.0))
        weight = rollout["weight"].astype(np.float64)
        ratio[stale] = weight[stale] = 0.0

        returns, advantage = returns_and_advantages(experience, values, ratio, config)
        normalizer = normalizer.with_returns(returns, rows)

        batch = Batch(
            order=along_trajectories(rollout, rows)[None],
            edges=np.array([0, len(rows)], np.int64),
            log_prob=log_prob,
            advantage=ratio * standardized(advantage, experience, normalizer)[0],
            target=normalizer.scale_returns(returns),
            weight=weight,
        )
        # `log_prob` is the current policy's, so PPO's ratio is 1 and nothing is clipped. The
        # gradient of PPO's loss is then the plain policy gradient, which is IMPALA's.
        metrics = backend.fit(batch, PPO_LOSS, learning_rate, experience.actor_rate_scale)
    del metrics["approx_kl"], metrics["clip_fraction"]
    metrics["explained_variance"] = explained_variance(values, returns, rows)
    metrics["importance"] = float(ratio[rows].mean())
    return metrics, normalizer
