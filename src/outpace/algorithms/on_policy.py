"""The on-policy learner: an actor and a critic learn from each rollout, which is then dropped."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from outpace.algorithms.base import Backend, require_finite
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array


class Experience(NamedTuple):
    """The input of one update."""

    rollout: Rollout
    rows: Array  # The rows that are steps.
    lag: Array  # For each of `rows`, how many updates old the policy that acted was.
    acting_normalizer: Normalizer  # The update must normalise observations as acting did.
    normalizer: Normalizer  # For the next policy. It includes this rollout's observations.
    # The size to clip rewards to. The actor gets an outlier in full, because it may be real and can
    # spoil one update at most. The critic does not, because its scale would stay wrong.
    reward_clip: float
    critic_reward_clip: float


class Batch(NamedTuple):
    """What the gradient steps learn from. The last four arrays are indexed by rollout row."""

    order: Array  # For each epoch, the rows in the order in which they are used.
    edges: Array  # Where each minibatch of an epoch begins, and where the last one ends.
    log_prob: Array
    advantage: Array
    target: Array  # For the critic, in normalised units.
    weight: Array


class LossInputs(NamedTuple):
    """PyTorch tensors, with one value for each step of a minibatch."""

    log_prob: Any
    entropy: Any
    value: Any
    old_log_prob: Any
    advantage: Any
    target: Any


class Loss(NamedTuple):
    # For PyTorch. It returns each step's loss, and each step's value of every metric.
    function: Callable[[LossInputs, Config], tuple[Any, list[Any]]]
    metrics: tuple[str, ...]
    # For the compiled back end: kernels that run all gradient steps of the actor and of the critic.
    # Each returns the sums of its metrics, and last the sum of its gradient norms.
    fit_actor: Callable[..., tuple[float, ...]] | None = None
    fit_critic: Callable[..., tuple[float, ...]] | None = None

    def named_metrics(self, means: Array) -> dict[str, float]:
        names = *self.metrics, "actor_grad_norm", "critic_grad_norm"
        return dict(zip(names, require_finite(means).tolist(), strict=True))


class OnPolicyBackend(Backend, Protocol):
    # True if its log-probabilities differ from those of acting even at zero lag.
    recompute_log_probs: bool

    def load_rollout(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        """Keep the rollout for `log_probs` and `fit`. Returns the critic's output for every row."""

    def log_probs(self, rows: Array) -> Array:
        """The log-probabilities of these rows' actions under the current weights."""

    def fit(self, batch: Batch, loss: Loss, learning_rate: float) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the means of the metrics."""


# The float is the learning rate. An update returns its metrics and the next policy's normaliser.
UpdateFunction = Callable[
    [OnPolicyBackend, Experience, Config, float, np.random.Generator],
    tuple[dict[str, float], Normalizer],
]


class OnPolicyLearner:
    def __init__(
        self,
        update: UpdateFunction,
        config: Config,
        backend: OnPolicyBackend,
        normalizer: Normalizer,
    ) -> None:
        self._update = update
        self._config = config
        self._backend = backend
        self._normalizer = normalizer
        self._outliers = Outliers(normalizer.spec, config.reward_clip)
        self._version = 0
        self._rollout = Rollout(normalizer.spec, 0)

    def observe(self, rollout: Rollout) -> None:
        self._rollout = rollout

    def step(self, rate_scale: float) -> dict[str, float]:
        config, experience = self._config, self._experience()
        learning_rate = config.learning_rate * rate_scale
        rng = np.random.default_rng([config.seed, self._version])
        metrics, self._normalizer = self._update(
            self._backend, experience, config, learning_rate, rng
        )
        self._version += 1
        return metrics | {
            "learning_rate": learning_rate,
            "policy_lag": float(experience.lag.sum()) / len(experience.rows),
            "stale_steps": int(np.count_nonzero(experience.lag > config.max_policy_lag)),
        }

    def snapshot(self) -> Snapshot:
        return Snapshot(self._version, self._backend.weights(), self._normalizer)

    def state(self) -> dict[str, Array]:
        return self._backend.optimizer_state() | self._outliers.state()

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version

    def _experience(self) -> Experience:
        rollout, rows = self._rollout, self._rollout.steps()
        normalizer = self._outliers.update(self._normalizer, rollout, rows)
        reward_clip, limit = self._config.reward_clip or math.inf, self._outliers.reward_limit
        has_outlier = limit < np.abs(rollout["reward"][rows]).max()
        return Experience(
            rollout=rollout,
            rows=rows,
            lag=self._version - rollout["version"][rows],
            # A new policy ignores its inputs, so its first update can use the new statistics.
            acting_normalizer=self._normalizer if self._version else normalizer,
            normalizer=normalizer,
            reward_clip=reward_clip,
            critic_reward_clip=min(limit, reward_clip) if has_outlier else reward_clip,
        )


def standardized(advantage: Array, rows: Array, normalizer: Normalizer) -> Array:
    """The advantages, scaled so that those of `rows` have mean 0 and standard deviation 1."""
    mean, std = _mean_and_std(advantage[rows])
    return (advantage - mean) / (std + 1e-8 * normalizer.return_scale[1])


def explained_variance(values: Array, returns: Array, rows: Array) -> float:
    error_std, return_std = (_mean_and_std(x[rows])[1] for x in (returns - values, returns))
    return 1 - (error_std / return_std) ** 2 if return_std else 0.0


def _mean_and_std(values: Array) -> tuple[float, float]:
    """NumPy's own functions have an overhead that shows in an update of two milliseconds."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(float(deviations @ deviations) / len(values))
