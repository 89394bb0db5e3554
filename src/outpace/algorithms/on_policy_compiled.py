"""The on-policy back end for plain MLPs, its gradient written out. Tests hold it to PyTorch's."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from outpace.algorithms.on_policy import LOG_RATIO_LIMIT, Batch, OnPolicyConfig
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.nn.compiled.mlp import BLOCK, Trainable, adam_step, backward, forward_rows, predict
from outpace.nn.compiled.policy import plain_mlps
from outpace.nn.distribution import LOG_STD_RANGE, log_prob_backward, score
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array, helper, kernel
from outpace.utils.machine import Cores


class _Adam(NamedTuple):
    steps_taken: int
    rate: float
    max_norm: float


class CompiledBackend:
    """The actor and the critic share nothing, so with two cores each learns on its own."""

    recompute_log_probs = False

    def __init__(
        self, network: NetworkSpec, config: OnPolicyConfig, seed: int, cores: Cores
    ) -> None:
        rng = np.random.default_rng(seed)
        self._mlps = plain_mlps(network)
        self._actor, self._critic = (mlp.new_trainable(rng) for mlp in self._mlps)
        self._config = config
        self._branches = np.array(network.spec.branches, np.int64)
        self._second_core = ThreadPoolExecutor(1, "outpace-critic")
        self._cores = cores
        self._adam_steps = 0
        self._rollout = Rollout(network.spec, 0)
        self._inputs = np.zeros((0, 0), np.float32)

    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        self._rollout, self._inputs = rollout, normalizer.inputs(rollout, 0, rollout.size)
        critic, values = self._critic, np.empty((rollout.size, 1), np.float32)
        predict(critic.parameters, critic.sizes, critic.work, self._inputs, values, False)
        return values[:, 0]

    def log_probs(self, rows: Array) -> Array:
        acted = self._branches, self._rollout.actions, self._rollout.invalid_actions
        return _log_probs(self._actor, self._inputs, rows, *acted)

    def fit(self, batch: Batch, rate: float) -> Array:
        config, rollout = self._config, self._rollout
        shared = self._inputs, batch, _Adam(self._adam_steps, rate, config.max_grad_norm)
        fit_critic = partial(_fit_critic, self._critic, *shared, config.value_weight)
        critic_job = self._second_core.submit(fit_critic) if self._cores.for_learning > 1 else None
        acted = self._branches, rollout.actions, rollout.invalid_actions
        totals = _fit_actor(self._actor, *shared, *acted, config.clip, config.entropy)
        totals += critic_job.result() if critic_job else fit_critic()
        updates = len(batch.order) * (len(batch.edges) - 1)
        self._adam_steps += updates
        return np.array([total / updates for total in totals])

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
        self._second_core.shutdown()

    def _named(self, part: str, copy: bool) -> dict[str, Array]:
        named: dict[str, Array] = {}
        for mlp, net in zip(self._mlps, (self._actor, self._critic), strict=True):
            named |= mlp.named(getattr(net, part).copy() if copy else getattr(net, part))
        return named


@kernel
def _log_probs(
    net: Trainable,
    inputs: Array,
    rows: Array,
    branches: Array,
    actions: Array,
    invalid_actions: Array,
) -> Array:
    log_std = net.parameters[len(net.parameters) - (actions.shape[1] - len(branches)) :]
    log_probs = np.empty(len(rows), np.float64)
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        scored = score(
            forward_rows(net, inputs, block), log_std, branches, actions, invalid_actions, block
        )[0]
        for i in range(len(block)):
            log_probs[first + i] = scored[i]
    return log_probs


@kernel
def _fit_actor(
    net: Trainable,
    inputs: Array,
    batch: Batch,
    adam: _Adam,
    branches: Array,
    actions: Array,
    invalid_actions: Array,
    clip: float,
    entropy_weight: float,
) -> tuple[float, ...]:
    log_stds_at = len(net.parameters) - (actions.shape[1] - len(branches))
    log_std, d_log_std = net.parameters[log_stds_at:], net.gradient[log_stds_at:]
    d_log_prob, d_entropy = np.zeros(BLOCK, np.float64), np.zeros(BLOCK, np.float64)
    loss = mean_entropy = kl = clipped = norm = 0.0
    for update in range(len(batch.order) * (len(batch.edges) - 1)):
        minibatch = _minibatch(batch, update)
        for first in range(0, len(minibatch), BLOCK):
            rows = minibatch[first : first + BLOCK]
            outputs = forward_rows(net, inputs, rows)
            log_prob, entropy = score(outputs, log_std, branches, actions, invalid_actions, rows)
            for i, row in enumerate(rows):
                share, advantage = batch.weight[row] / len(minibatch), batch.advantage[row]
                log_ratio = log_prob[i] - batch.log_prob[row]
                in_range = abs(log_ratio) <= LOG_RATIO_LIMIT
                log_ratio = min(max(log_ratio, -LOG_RATIO_LIMIT), LOG_RATIO_LIMIT)
                ratio = math.exp(log_ratio)
                gain = ratio * advantage
                clipped_gain = min(max(ratio, 1 - clip), 1 + clip) * advantage
                d_log_prob[i] = -share * gain if gain <= clipped_gain and in_range else 0.0
                d_entropy[i] = -share * entropy_weight
                loss -= share * min(gain, clipped_gain)
                mean_entropy += share * entropy[i]
                kl += share * (ratio - 1 - log_ratio)
                clipped += share * (abs(ratio - 1) > clip)
            log_prob_backward(
                outputs, log_std, branches, actions, rows, d_log_prob, d_entropy, d_log_std
            )
            backward(net, len(rows))
        norm += adam_step(net, adam.steps_taken + update + 1, adam.rate, adam.max_norm)
        for j in range(len(log_std)):
            log_std[j] = min(max(log_std[j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
    return loss, mean_entropy, kl, clipped, norm


@kernel
def _fit_critic(
    net: Trainable, inputs: Array, batch: Batch, adam: _Adam, value_weight: float
) -> tuple[float, ...]:
    loss = norm = 0.0
    for update in range(len(batch.order) * (len(batch.edges) - 1)):
        minibatch = _minibatch(batch, update)
        for first in range(0, len(minibatch), BLOCK):
            rows = minibatch[first : first + BLOCK]
            values = forward_rows(net, inputs, rows)
            for i, row in enumerate(rows):
                share, error = batch.weight[row] / len(minibatch), values[i, 0] - batch.target[row]
                loss += share * error * error
                values[i, 0] = share * value_weight * 2 * error
            backward(net, len(rows))
        norm += adam_step(net, adam.steps_taken + update + 1, adam.rate, adam.max_norm)
    return loss, norm


@helper
def _minibatch(batch: Batch, update: int) -> Array:
    epoch, part = divmod(update, len(batch.edges) - 1)
    rows: Array = batch.order[epoch][batch.edges[part] : batch.edges[part + 1]]
    return rows
