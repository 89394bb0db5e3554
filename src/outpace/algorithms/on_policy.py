"""What PPO and IMPALA share: an actor and a critic that learn from each rollout, and drop it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from outpace.algorithms.base import require_finite
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array

# Beyond this the ratio of probabilities would overflow a gradient; such a step teaches nothing.
LOG_RATIO_LIMIT = 20.0
# What a back end's `fit` reports, in order, each as a mean over minibatches.
FIT_METRICS = (
    *("policy_loss", "entropy", "approx_kl", "clip_fraction", "actor_grad_norm"),
    *("value_loss", "critic_grad_norm"),
)


@dataclass(frozen=True)
class OnPolicyConfig:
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
    memory_steps: int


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

    recompute_log_probs: bool  # Then even at zero lag its policy is not quite the one that acted.

    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        """Hold on to the rollout for `fit`, and return the critic's output for every row."""

    def log_probs(self, rows: Array) -> Array:
        """Of these taken rows' actions, under the weights as they are now."""

    def fit(self, batch: Batch, rate: float) -> Array:
        """Descend PPO's loss. Where the ratio is 1, its gradient is the plain policy gradient."""

    def weights(self) -> dict[str, Array]: ...

    def optimizer_state(self) -> dict[str, Array]:
        """Adam's "steps", and "mean.NAME" and "square.NAME" for each weight."""

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None: ...

    def close(self) -> None: ...


@dataclass
class Update:
    """One rollout, as an algorithm sees it."""

    config: OnPolicyConfig
    backend: Backend
    rollout: Rollout
    rows: Array  # Its steps,
    lag: Array  # and how many updates old the policy that chose each is.
    rate: float
    rng: np.random.Generator
    acted_with: Normalizer
    normalizer: Normalizer  # For the next policy.
    reward_limit: float  # For the critic.

    def estimate(self, estimator: Callable[[float], tuple[Array, Array]]) -> tuple[Array, Array]:
        """Returns and advantages, from an estimator that takes the size to clip rewards to.

        The actor gets an outlier in full, as it may be real and can spoil one update at most. The
        critic does not: its scale would be spoilt for good.
        """
        reward_clip = self.config.reward_clip or math.inf
        returns, advantage = estimator(reward_clip)
        if self.reward_limit < min(reward_clip, np.abs(self.rollout["reward"][self.rows]).max()):
            returns = estimator(self.reward_limit)[0]
        return returns, advantage

    def values(self) -> Array:
        """For every row, in the env's reward units. The back end takes the rollout."""
        mean, std = self.normalizer.return_scale
        return mean + std * self.backend.take(self.rollout, self.acted_with).astype(np.float64)

    def critic_targets(self, returns: Array) -> Array:
        self.normalizer = self.normalizer.seeing_returns(returns, self.rows)
        mean, std = self.normalizer.return_scale
        return (returns - mean) / std

    def standardized(self, advantage: Array) -> Array:
        mean, std = _mean_and_std(advantage[self.rows])
        return (advantage - mean) / (std + 1e-8 * self.normalizer.return_scale[1])

    def fit(self, batch: Batch, values: Array, returns: Array) -> dict[str, float]:
        fitted = require_finite(self.backend.fit(batch, self.rate))
        missed, spread = (_mean_and_std(x[self.rows])[1] for x in (returns - values, returns))
        explained = 1 - (missed / spread) ** 2 if spread else 0.0
        return dict(zip(FIT_METRICS, fitted.tolist(), strict=True)) | {
            "explained_variance": explained
        }


class OnPolicy:
    def __init__(
        self,
        algorithm: Callable[[Update], dict[str, float]],
        config: OnPolicyConfig,
        backend: Backend,
        normalizer: Normalizer,
        seed: int,
    ) -> None:
        self._algorithm = algorithm
        self._config = config
        self._backend = backend
        self._normalizer = normalizer
        self._outliers = Outliers(normalizer.spec, config.reward_clip)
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
        normalizer = self._outliers.update(self._normalizer, rollout, rows)
        update = Update(
            config, self._backend, rollout, rows,
            lag=self._version - rollout["version"][rows],
            rate=config.learning_rate * rate_scale,
            rng=np.random.default_rng([self._seed, self._version]),
            acted_with=self._normalizer if self._version else normalizer,
            normalizer=normalizer,
            reward_limit=self._outliers.reward_limit,
        )  # fmt: skip
        metrics = self._algorithm(update) | {
            "learning_rate": update.rate,
            "policy_lag": float(update.lag.sum()) / len(rows),
            "stale_steps": int(np.count_nonzero(update.lag > config.max_policy_lag)),
        }
        self._normalizer = update.normalizer
        self._version += 1
        return metrics

    def snapshot(self) -> Snapshot:
        return Snapshot(self._version, self._backend.weights(), self._normalizer)

    def state(self) -> dict[str, Array]:
        return self._backend.optimizer_state() | self._outliers.state()

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version


def _mean_and_std(values: Array) -> tuple[float, float]:
    """As NumPy's own, whose overhead shows when an update takes two milliseconds."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(float(deviations @ deviations) / len(values))
