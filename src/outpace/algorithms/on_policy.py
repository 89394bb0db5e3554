"""The on-policy learner: an actor and a critic learn from the last few rollouts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from outpace.algorithms.base import Adjustments, Backend, require_finite
from outpace.algorithms.novelty import Novelty
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.recent_rollouts import RecentRollouts
from outpace.data.returns import advantages
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array

_NOVELTY_DISCOUNT = 0.9  # With no critic for the bonus, a longer horizon would be mostly noise.
_RATE_SCALE_KEY = "actor_rate_scale"  # In the learner's state.
_MIN_RATE_SCALE, _MAX_RATE_CHANGE = 0.01, 1.5
_KL_RESPONSE = 0.3  # The KL divergence is noisy, so one update corrects only a part of its error.


class Experience(NamedTuple):
    """The input of one update."""

    rollout: Rollout  # The new one, followed by any earlier ones that `kept_rollouts` keeps.
    rows: Array  # The rows that are steps.
    new_steps: int  # The first so many of `rows` are new.
    lag: Array  # For each of `rows`, how many updates old its policy was when the step was new.
    acting_normalizer: Normalizer  # The update must normalise observations as acting did.
    normalizer: Normalizer  # For the next policy. It includes this rollout's observations.
    # The size to clip rewards to. The actor gets an outlier in full, because it may be real and can
    # spoil one update at most. The critic does not, because its scale would stay wrong.
    reward_clip: float
    critic_reward_clip: float
    # For each row, the advantage of novelty, or None. The critic knows nothing of the bonus.
    novelty: Array | None
    actor_rate_scale: float  # For the actor's learning rate. It is below 1 to hold `target_kl`.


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
    # With a shared encoder: a kernel that adds to both gradients and to the sums, for a few rows.
    add_gradients: Callable[..., None] | None = None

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

    def fit(
        self, batch: Batch, loss: Loss, learning_rate: float, actor_rate_scale: float = 1.0
    ) -> dict[str, float]:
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
        self._recent = RecentRollouts(config.kept_rollouts)
        self._novelty = Novelty()
        self._adjustments: Adjustments | None = None
        self._actor_rate_scale = 1.0

    def adjust(self, adjustments: Adjustments) -> None:
        before, self._adjustments = self._adjustments or adjustments, adjustments
        gamma, gae_lambda, curiosity, reward_offset, _ = adjustments
        if reward_offset != before.reward_offset:
            self._normalizer = self._normalizer.for_a_new_task(resets_return_scale=True)
            self._recent.clear()
        elif gamma != before.gamma:
            self._normalizer = self._normalizer.for_a_new_task(resets_return_scale=False)
        self._config = self._config.updated(gamma=gamma, gae_lambda=gae_lambda, curiosity=curiosity)

    def observe(self, rollout: Rollout) -> None:
        self._rollout = rollout
        if self._adjustments:
            rollout["reward"][:] -= self._adjustments.reward_offset

    def step(self, rate_scale: float) -> dict[str, float]:
        config, experience = self._config, self._experience()
        learning_rate = config.learning_rate * rate_scale
        rng = np.random.default_rng([config.seed, self._version])
        metrics, self._normalizer = self._update(
            self._backend, experience, config, learning_rate, rng
        )
        self._version += 1
        if config.target_kl:
            metrics["actor_learning_rate"] = learning_rate * self._actor_rate_scale
            self._follow_target_kl(config.target_kl, metrics["approx_kl"])
        lag = experience.lag[: experience.new_steps]
        return metrics | {
            "learning_rate": learning_rate,
            "policy_lag": float(lag.sum()) / len(lag),
            "stale_steps": int(np.count_nonzero(lag > config.max_policy_lag)),
        }

    def snapshot(self) -> Snapshot:
        is_correlated = bool(self._adjustments and self._adjustments.has_correlated_noise)
        weights, normalizer = self._backend.weights(), self._normalizer
        return Snapshot(self._version, weights, normalizer, has_correlated_noise=is_correlated)

    def state(self) -> dict[str, Array]:
        rate_scale = {_RATE_SCALE_KEY: np.array([self._actor_rate_scale])}
        return self._backend.optimizer_state() | self._outliers.state() | rate_scale

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version
        self._recent.clear()
        is_saved = state and _RATE_SCALE_KEY in state and self._config.target_kl
        self._actor_rate_scale = float(state[_RATE_SCALE_KEY][0]) if state and is_saved else 1.0

    def _follow_target_kl(self, target_kl: float, kl: float) -> None:
        """As a policy's noise falls, the same learning rate takes ever larger steps."""
        change = (target_kl / max(kl, 1e-9)) ** _KL_RESPONSE
        change = min(max(change, 1 / _MAX_RATE_CHANGE), _MAX_RATE_CHANGE)
        self._actor_rate_scale = min(max(self._actor_rate_scale * change, _MIN_RATE_SCALE), 1.0)

    def _experience(self) -> Experience:
        new_rows = self._rollout.steps()
        normalizer = self._outliers.update(self._normalizer, self._rollout, new_rows)
        novelty = None
        if self._config.curiosity:
            novelty = self._novelty_advantage(new_rows, normalizer)
            self._recent.clear()  # What was new in an earlier rollout no longer is.
        rollout = self._recent.add(self._rollout)
        rows = rollout.steps()
        reward_clip, limit = self._config.reward_clip or math.inf, self._outliers.reward_limit
        has_outlier = limit < np.abs(rollout["reward"][rows]).max()
        lag = self._version - (rollout["version"] + self._recent.ages())[rows]
        if has_outlier:
            self._recent.clear()
        return Experience(
            rollout=rollout,
            rows=rows,
            new_steps=len(new_rows),
            lag=lag,
            # A new policy ignores its inputs, so its first update can use the new statistics.
            acting_normalizer=self._normalizer if self._version else normalizer,
            normalizer=normalizer,
            reward_clip=reward_clip,
            critic_reward_clip=min(limit, reward_clip) if has_outlier else reward_clip,
            novelty=novelty,
            actor_rate_scale=self._actor_rate_scale,
        )

    def _novelty_advantage(self, rows: Array, normalizer: Normalizer) -> Array:
        """The sum of the next few steps' bonuses, with a standard deviation of `curiosity`."""
        assert self._config.curiosity is not None
        table = self._rollout.table[: self._rollout.size].copy()
        table["reward"] = self._novelty.bonus(self._rollout, normalizer)
        usual = np.full(len(table), table["reward"][rows].mean() / (1 - _NOVELTY_DISCOUNT))
        sums = advantages(table, usual, _NOVELTY_DISCOUNT, 1.0, math.inf)
        mean, std = _mean_and_std(sums[rows])
        return (sums - mean) * (self._config.curiosity / (std + 1e-3))


def standardized(advantage: Array, experience: Experience, normalizer: Normalizer) -> Array:
    """The advantages with mean 0 and standard deviation 1, plus those of any novelty bonus."""
    mean, std = _mean_and_std(advantage[experience.rows])
    scaled = (advantage - mean) / (std + 1e-8 * normalizer.return_scale[1])
    return scaled if experience.novelty is None else scaled + experience.novelty


def explained_variance(values: Array, returns: Array, rows: Array) -> float:
    error_std, return_std = (_mean_and_std(x[rows])[1] for x in (returns - values, returns))
    return 1 - (error_std / return_std) ** 2 if return_std else 0.0


def _mean_and_std(values: Array) -> tuple[float, float]:
    """NumPy's own functions have an overhead that shows in an update of two milliseconds."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(float(deviations @ deviations) / len(values))
