"""The on-policy back end for plain MLPs on the CPU. It runs a loss's Numba kernels."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from outpace.algorithms.on_policy_backend import Batch, Loss
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.nn.compiled.mlp import (
    BLOCK,
    Trainable,
    adam_step,
    backward,
    forward_rows,
    mlps_of,
    predict,
)
from outpace.nn.distribution import LOG_STD_RANGE, log_prob_and_entropy
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array, helper, kernel
from outpace.utils.parallel import in_parallel
from outpace.utils.threads import Cores


class FitSettings(NamedTuple):
    """The numbers that the kernels need. Numba cannot read a `Config`."""

    adam_steps: int  # Taken before this update.
    learning_rate: float
    max_grad_norm: float
    clip: float
    entropy: float
    value_weight: float


class ActionColumns(NamedTuple):
    branches: Array  # The number of choices in each discrete branch.
    actions: Array
    invalid_actions: Array


class CompiledBackend:
    """The actor and the critic share no weights, so with two cores they learn in parallel."""

    recompute_log_probs = False
    max_threads = 2

    def __init__(self, network: NetworkSpec, config: Config, cores: Cores) -> None:
        rng = np.random.default_rng(config.seed)
        self._mlps = mlps_of(network)
        self._actor, self._critic = (mlp.new_trainable(rng) for mlp in self._mlps)
        self._config = config
        self._branches = np.array(network.spec.branches, np.int64)
        self._threads = ThreadPoolExecutor(cores.total, "outpace-learner")
        self._cores = cores
        self._adam_steps = 0

    def configure(self, config: Config) -> None:
        self._config = config

    def load_rollout(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        self._inputs = self._features(rollout, normalizer)
        self._columns = ActionColumns(self._branches, rollout.actions, rollout.invalid_actions)
        critic, values = self._critic, np.empty((rollout.size, 1), np.float32)
        predict(critic.parameters, critic.sizes, critic.work, self._inputs, values, False)
        return values[:, 0]

    def log_probs(self, rows: Array) -> Array:
        return _log_probs(self._actor, self._inputs, rows, self._columns)

    def fit(
        self, batch: Batch, loss: Loss, learning_rate: float, actor_rate_scale: float = 1.0
    ) -> dict[str, float]:
        config = self._config
        settings = FitSettings(
            self._adam_steps, learning_rate, config.max_grad_norm,
            config.clip, config.entropy, config.value_weight,
        )  # fmt: skip
        actor_settings = settings._replace(learning_rate=learning_rate * actor_rate_scale)
        sums = self._fit(batch, loss, actor_settings, settings)
        steps = len(batch.order) * (len(batch.edges) - 1)
        self._adam_steps += steps
        for net, own in ((self._actor, actor_settings), (self._critic, settings)):
            first_layer = net.parameters[: net.sizes[0] * net.sizes[1]]
            first_layer *= math.exp(-config.input_decay * own.learning_rate * steps)
        return loss.named_metrics(sums / steps)

    def weights(self) -> dict[str, Array]:
        return self._named("parameters", copy=True)

    def optimizer_state(self) -> dict[str, Array]:
        return {
            f"{moment}.{name}": array
            for moment in ("mean", "square")
            for name, array in self._named(moment, copy=True).items()
        } | {"steps": np.array([self._adam_steps], np.int64)}

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        for name, view in self._named("parameters", copy=False).items():
            view[...] = weights[name]
        for moment in ("mean", "square"):
            for name, view in self._named(moment, copy=False).items():
                view[...] = optimizer[f"{moment}.{name}"] if optimizer else 0
        self._adam_steps = int(optimizer["steps"][0]) if optimizer else 0

    def close(self) -> None:
        self._threads.shutdown()

    def _features(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        return normalizer.inputs(rollout, 0, rollout.size)

    def _fit(self, batch: Batch, loss: Loss, actor: FitSettings, critic: FitSettings) -> Array:
        """The sums of the metrics, and then of the actor's and the critic's gradient norms."""
        with self._cores.threads_for(id(self), batch.order.size, self.max_threads) as threads:
            return self._fit_on(threads, batch, loss, actor, critic)

    def _fit_on(
        self, threads: int, batch: Batch, loss: Loss, actor: FitSettings, critic: FitSettings
    ) -> Array:
        assert loss.fit_actor is not None
        jobs = (
            partial(loss.fit_actor, self._actor, self._inputs, batch, actor, self._columns),
            partial(_fit_critic, self._critic, self._inputs, batch, critic),
        )
        (*of_actor, actor_norm), (*of_critic, critic_norm) = (
            in_parallel(self._threads, jobs) if threads > 1 else [job() for job in jobs]
        )
        return np.array([*of_actor, *of_critic, actor_norm, critic_norm])

    def _named(self, part: str, copy: bool) -> dict[str, Array]:
        """One field of both networks' `Trainable`, split up under the weights' names."""
        named: dict[str, Array] = {}
        for mlp, net in zip(self._mlps, (self._actor, self._critic), strict=True):
            named |= mlp.named(getattr(net, part).copy() if copy else getattr(net, part))
        return named


@helper
def count_minibatches(batch: Batch) -> int:
    return len(batch.order) * (len(batch.edges) - 1)


@helper
def minibatch_rows(batch: Batch, step: int) -> Array:
    epoch, part = divmod(step, len(batch.edges) - 1)
    rows: Array = batch.order[epoch][batch.edges[part] : batch.edges[part + 1]]
    return rows


@helper
def log_std_of(flat: Array, columns: ActionColumns) -> Array:
    """The end of the actor's parameters, or of their gradient."""
    return flat[len(flat) - (columns.actions.shape[1] - len(columns.branches)) :]


@helper
def add_critic_gradient(
    net: Trainable, inputs: Array, rows: Array, share: float, batch: Batch, settings: FitSettings
) -> float:
    values, loss = forward_rows(net, inputs, rows), 0.0
    for i, row in enumerate(rows):
        weight, error = share * batch.weight[row], values[i, 0] - batch.target[row]
        loss += weight * error * error
        values[i, 0] = weight * settings.value_weight * 2 * error  # The derivative.
    backward(net, len(rows))
    return loss


@kernel
def _fit_critic(
    net: Trainable, inputs: Array, batch: Batch, settings: FitSettings
) -> tuple[float, ...]:
    total_loss = total_norm = 0.0
    for step in range(count_minibatches(batch)):
        minibatch = minibatch_rows(batch, step)
        for first in range(0, len(minibatch), BLOCK):
            rows, share = minibatch[first : first + BLOCK], 1 / len(minibatch)
            total_loss += add_critic_gradient(net, inputs, rows, share, batch, settings)
        adam_steps = settings.adam_steps + step + 1
        total_norm += adam_step(net, adam_steps, settings.learning_rate, settings.max_grad_norm)
    return total_loss, total_norm


@kernel
def clamp_log_std(actor: Trainable, columns: ActionColumns) -> None:
    log_std = log_std_of(actor.parameters, columns)
    for j in range(len(log_std)):
        log_std[j] = min(max(log_std[j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])


@kernel
def _log_probs(net: Trainable, inputs: Array, rows: Array, columns: ActionColumns) -> Array:
    log_std, (branches, actions, invalid_actions) = log_std_of(net.parameters, columns), columns
    log_probs = np.empty(len(rows), np.float64)
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        outputs = forward_rows(net, inputs, block)
        found, _ = log_prob_and_entropy(outputs, log_std, branches, actions, invalid_actions, block)
        for i in range(len(block)):
            log_probs[first + i] = found[i]
    return log_probs
