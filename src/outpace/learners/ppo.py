"""Proximal policy optimisation. The loss is in `ppo_torch`, and again in `ppo_compiled`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from outpace.jit import Array
from outpace.normalize import Normalizer
from outpace.policies.contract import Snapshot
from outpace.returns import advantages
from outpace.rollout import Rollout
from outpace_worker.errors import OutpaceError

# Beyond this the ratio of probabilities would overflow a gradient; such a step teaches nothing.
LOG_RATIO_LIMIT = 20.0
# A step chosen by an older policy counts at most this many times over.
_MOST_IMPORTANCE = 2.0
# What a back end's `fit` reports, in order, each as a mean over minibatches.
FIT_METRICS = (
    *("policy_loss", "entropy", "approx_kl", "clip_fraction", "actor_grad_norm"),
    *("value_loss", "critic_grad_norm"),
)


@dataclass(frozen=True)
class PPOConfig:
    learning_rate: float
    gamma: float
    gae_lambda: float
    clip: float
    entropy: float
    value_weight: float
    max_grad_norm: float
    minibatch: int
    epochs: int
    reward_clip: float | None
    max_policy_lag: int


class Batch(NamedTuple):
    """One update's data. The columns are indexed by rollout row."""

    order: Array  # For each epoch, the rows to learn from, shuffled.
    edges: Array  # Where each minibatch of an epoch begins, and where the last ends.
    log_prob: Array
    advantage: Array
    target: Array  # For the critic, in normalised units.
    weight: Array


class Backend(Protocol):
    """A network with its optimiser."""

    rounds_coarsely: bool  # Then even at zero lag its policy is not quite the one that acted.

    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        """Hold on to the rollout for `fit`, and return the critic's output for every row."""

    def log_probs(self, rows: Array) -> Array:
        """Of these taken rows' actions, under the weights as they are now."""

    def fit(self, batch: Batch, rate: float) -> Array: ...

    def weights(self) -> dict[str, Array]: ...

    def optimizer_state(self) -> dict[str, Array]:
        """Adam's "steps", and "mean.NAME" and "square.NAME" for each weight."""

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None: ...

    def close(self) -> None: ...


class PPO:
    def __init__(self, config: PPOConfig, backend: Backend, normalizer: Normalizer, seed: int):
        self._config = config
        self._backend = backend
        self._normalizer = normalizer
        self._seed = seed
        self._version = 0
        self._rollout = Rollout(normalizer.spec, 0)

    def observe(self, rollout: Rollout) -> None:
        self._rollout = rollout

    def step(self, rate_scale: float) -> dict[str, float]:
        config, rollout = self._config, self._rollout
        rows = rollout.steps()
        # The update sees observations as the acting policy did; the statistics move afterwards.
        # Only a new policy, which ignores its inputs, can have them at once.
        normalizer = self._normalizer.seeing(rollout, rows)
        outputs = self._backend.take(rollout, self._normalizer if self._version else normalizer)

        lag = self._version - rollout["version"][rows]
        log_prob, importance = self._against_the_present(rows, lag)

        mean, std = normalizer.return_scale
        values = mean + std * outputs.astype(np.float64)
        reward_clip = config.reward_clip or math.inf
        advantage = advantages(rollout.table, values, config.gamma, config.gae_lambda, reward_clip)
        returns = values + advantage
        normalizer = normalizer.seeing_returns(returns, rows)
        mean, std = normalizer.return_scale
        advantage_mean, advantage_std = _mean_and_std(advantage[rows])

        rng = np.random.default_rng([self._seed, self._version])
        minibatches = math.ceil(len(rows) / config.minibatch)
        batch = Batch(
            order=rng.permuted(np.tile(rows, (config.epochs, 1)), axis=1),
            # Even parts, so that no step is dropped and no minibatch is a noisy remnant.
            edges=np.arange(minibatches + 1, dtype=np.int64) * len(rows) // minibatches,
            log_prob=log_prob,
            advantage=(advantage - advantage_mean) / (advantage_std + 1e-8 * std),
            target=(returns - mean) / std,
            weight=rollout["weight"] * importance,
        )
        rate = config.learning_rate * rate_scale
        fitted = self._backend.fit(batch, rate)
        if not np.isfinite(fitted).all():
            raise OutpaceError(
                "Learning diverged: a loss or a gradient is no longer finite. Lower learning_rate, "
                "and keep normalize on if observations or rewards are large."
            )

        returns_std = _mean_and_std(returns[rows])[1]
        metrics = dict(zip(FIT_METRICS, fitted.tolist(), strict=True)) | {
            "explained_variance": 1 - (advantage_std / returns_std) ** 2 if returns_std else 0.0,
            "learning_rate": rate,
            "policy_lag": float(lag.sum()) / len(rows),
            "stale_steps": int(np.count_nonzero(lag > config.max_policy_lag)),
        }
        self._normalizer = normalizer
        self._version += 1
        return metrics

    def _against_the_present(self, rows: Array, lag: Array) -> tuple[Array, Array]:
        """Each row's log-probability under the present policy, and its ratio to the acting one's.

        Clipping around the acting policy would pull the update back toward it. So the clip is
        around the present one, and the ratio makes up the difference (arXiv 2110.00641).
        """
        log_prob, importance = self._rollout["log_prob"].copy(), np.ones(self._rollout.size)
        old = rows if self._backend.rounds_coarsely else rows[lag > 0]
        if len(old):
            present = self._backend.log_probs(old)
            importance[old] = np.exp(
                np.minimum(present - log_prob[old], math.log(_MOST_IMPORTANCE))
            )
            importance[rows[lag > self._config.max_policy_lag]] = 0.0
            log_prob[old] = present
        return log_prob, importance

    def snapshot(self) -> Snapshot:
        return Snapshot(self._version, self._backend.weights(), self._normalizer)

    def state(self) -> dict[str, Array]:
        return self._backend.optimizer_state()

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version

    def close(self) -> None:
        self._backend.close()


def _mean_and_std(values: Array) -> tuple[float, float]:
    """As NumPy's own, whose overhead shows when an update takes two milliseconds."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(float(deviations @ deviations) / len(values))
