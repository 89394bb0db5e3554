"""What an on-policy update gives to its back end, and asks of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from outpace.algorithms.base import Backend, require_finite
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.utils.jit import Array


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
    is_discrete: bool  # Of the whole action space. Otherwise `log_prob` is of a density.


class Loss(NamedTuple):
    # For PyTorch. It returns each step's loss, and each step's value of every metric.
    function: Callable[[LossInputs, Config], tuple[Any, list[Any]]]
    metrics: tuple[str, ...]
    # For the compiled back end: a kernel that runs all of the actor's gradient steps. It returns
    # the sums of its metrics, and last of its gradient norms. The critic has a squared error.
    fit_actor: Callable[..., tuple[float, ...]] | None = None
    # For split minibatches: a kernel that adds a few rows to both gradients and to the sums.
    add_gradients: Callable[..., None] | None = None
    trains_noise: bool = True  # Whether `log_std` gets a gradient.

    def named_metrics(self, means: Array) -> dict[str, float]:
        names = *self.metrics, "actor_grad_norm", "critic_grad_norm"
        return dict(zip(names, require_finite(means).tolist(), strict=True))


class OnPolicyBackend(Backend, Protocol):
    # True if its log-probabilities differ from those of acting even at zero lag.
    recompute_log_probs: bool

    def configure(self, config: Config) -> None:
        """Use this `clip` and `entropy` from the next `fit` on."""

    def load_rollout(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        """Keep the rollout for `log_probs` and `fit`. Returns the critic's output for every row."""

    def log_probs(self, rows: Array) -> Array:
        """The log-probabilities of these rows' actions under the current weights."""

    def fit(
        self, batch: Batch, loss: Loss, learning_rate: float, actor_rate_scale: float = 1.0
    ) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the means of the metrics."""
