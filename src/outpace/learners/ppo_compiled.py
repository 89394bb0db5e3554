"""PPO's update for plain MLPs, its gradient written out. Tests hold it equal to `ppo_torch`."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from outpace.jit import Array, kernel
from outpace.learners.ppo import LOG_RATIO_LIMIT, Batch, PPOConfig
from outpace.normalize import Normalizer
from outpace.policies.compiled import plain_mlps
from outpace.policies.contract import Network
from outpace.policies.distribution import LOG_STD_RANGE, score, unscore
from outpace.policies.matmul import aligned_zeros
from outpace.policies.mlp import (
    BLOCK,
    Mlp,
    adam_step,
    backward,
    count_weights,
    forward_rows,
    predict,
)
from outpace.rollout import Rollout

_PARAMETERS, _GRADIENT, _MEAN, _SQUARE = range(4)  # The rows of a network's `state`.


class _Trainable:
    """One network, with all the memory that training it needs."""

    def __init__(self, mlp: Mlp, rng: np.random.Generator) -> None:
        self.mlp = mlp
        self.state = aligned_zeros(4, mlp.count)
        self.work = mlp.new_work()
        scratch = aligned_zeros(2, max(mlp.count, len(self.work)))
        self.arrays = self.state, mlp.sizes, self.work, scratch
        mlp.initialize(self.state[_PARAMETERS], rng)


class CompiledBackend:
    """The actor and the critic share nothing, so with two cores each learns on its own."""

    def __init__(self, network: Network, config: PPOConfig, seed: int, cores: int) -> None:
        rng = np.random.default_rng(seed)
        self._actor, self._critic = (_Trainable(mlp, rng) for mlp in plain_mlps(network))
        self._config = config
        self._branches = np.array(network.spec.branches, np.int64)
        self._second_core = ThreadPoolExecutor(1, "outpace-critic") if cores > 1 else None
        self._adam_steps = 0
        self._rollout = Rollout(network.spec, 0)
        self._inputs = np.zeros((0, 0), np.float32)

    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        self._rollout, self._inputs = rollout, normalizer.inputs(rollout, 0, rollout.size)
        critic, values = self._critic, np.empty((rollout.size, 1), np.float32)
        predict(critic.state[_PARAMETERS], critic.mlp.sizes, critic.work, self._inputs, values)
        return values[:, 0]

    def fit(self, batch: Batch, rate: float) -> Array:
        config, rollout = self._config, self._rollout
        shared = self._inputs, batch.order, batch.edges, batch.weight
        adam = self._adam_steps, rate, config.max_grad_norm
        fit_critic = partial(
            _fit_critic, *self._critic.arrays, *shared, *adam, batch.target, config.value_weight
        )
        critic_job = self._second_core.submit(fit_critic) if self._second_core else None
        actor_metrics = _fit_actor(
            *self._actor.arrays, *shared, *adam, self._branches, rollout.actions, rollout.masks,
            batch.log_prob, batch.advantage, config.clip, config.entropy,
        )  # fmt: skip
        critic_metrics = critic_job.result() if critic_job else fit_critic()
        updates = len(batch.order) * (len(batch.edges) - 1)
        self._adam_steps += updates
        return np.array([total / updates for total in actor_metrics + critic_metrics])

    def weights(self) -> dict[str, Array]:
        return self._copy_of(_PARAMETERS, "")

    def optimizer_state(self) -> dict[str, Array]:
        moments = self._copy_of(_MEAN, "mean.") | self._copy_of(_SQUARE, "square.")
        return moments | {"steps": np.array([self._adam_steps], np.int64)}

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        for net in (self._actor, self._critic):
            net.state[:] = 0
            for name, view in net.mlp.named(net.state[_PARAMETERS]).items():
                view[...] = weights[name]
            for row, prefix in ((_MEAN, "mean."), (_SQUARE, "square.")):
                for name, view in net.mlp.named(net.state[row]).items():
                    view[...] = optimizer[prefix + name] if optimizer else 0
        self._adam_steps = int(optimizer["steps"][0]) if optimizer else 0

    def close(self) -> None:
        if self._second_core:
            self._second_core.shutdown()

    def _copy_of(self, row: int, prefix: str) -> dict[str, Array]:
        return {
            prefix + name: view
            for net in (self._actor, self._critic)
            for name, view in net.mlp.named(net.state[row].copy()).items()
        }


@kernel
def _fit_actor(
    state: Array,
    sizes: Array,
    work: Array,
    scratch: Array,
    inputs: Array,
    order: Array,
    edges: Array,
    weight: Array,
    adam_steps: int,
    rate: float,
    max_norm: float,
    branches: Array,
    actions: Array,
    masks: Array,
    old_log_prob: Array,
    advantage: Array,
    clip: float,
    entropy_weight: float,
) -> tuple[float, ...]:
    parameters, gradient = state[_PARAMETERS], state[_GRADIENT]
    at, continuous = count_weights(sizes), actions.shape[1] - len(branches)
    log_std, d_log_std = parameters[at : at + continuous], gradient[at : at + continuous]
    d_log_prob, d_entropy = np.zeros(BLOCK, np.float64), np.zeros(BLOCK, np.float64)
    loss = mean_entropy = kl = clipped = norm = 0.0
    for update in range(len(order) * (len(edges) - 1)):
        epoch, part = divmod(update, len(edges) - 1)
        minibatch = order[epoch][edges[part] : edges[part + 1]]
        for first in range(0, len(minibatch), BLOCK):
            rows = minibatch[first : first + BLOCK]
            outputs = forward_rows(parameters, sizes, work, inputs, rows)
            log_prob, entropy = score(outputs, log_std, branches, actions, masks, rows)
            for i, row in enumerate(rows):
                share = weight[row] / len(minibatch)
                log_ratio = log_prob[i] - old_log_prob[row]
                in_range = abs(log_ratio) <= LOG_RATIO_LIMIT
                log_ratio = min(max(log_ratio, -LOG_RATIO_LIMIT), LOG_RATIO_LIMIT)
                ratio = math.exp(log_ratio)
                gain = ratio * advantage[row]
                clipped_gain = min(max(ratio, 1 - clip), 1 + clip) * advantage[row]
                d_log_prob[i] = -share * gain if gain <= clipped_gain and in_range else 0.0
                d_entropy[i] = -share * entropy_weight
                loss -= share * min(gain, clipped_gain)
                mean_entropy += share * entropy[i]
                kl += share * (ratio - 1 - log_ratio)
                clipped += share * (abs(ratio - 1) > clip)
            unscore(outputs, log_std, branches, actions, rows, d_log_prob, d_entropy, d_log_std)
            backward(parameters, sizes, work, len(rows), gradient, scratch)
        norm += adam_step(state, adam_steps + update + 1, rate, max_norm)
        for j in range(len(log_std)):
            log_std[j] = min(max(log_std[j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
    return loss, mean_entropy, kl, clipped, norm


@kernel
def _fit_critic(
    state: Array,
    sizes: Array,
    work: Array,
    scratch: Array,
    inputs: Array,
    order: Array,
    edges: Array,
    weight: Array,
    adam_steps: int,
    rate: float,
    max_norm: float,
    target: Array,
    value_weight: float,
) -> tuple[float, ...]:
    loss = norm = 0.0
    for update in range(len(order) * (len(edges) - 1)):
        epoch, part = divmod(update, len(edges) - 1)
        minibatch = order[epoch][edges[part] : edges[part + 1]]
        for first in range(0, len(minibatch), BLOCK):
            rows = minibatch[first : first + BLOCK]
            values = forward_rows(state[_PARAMETERS], sizes, work, inputs, rows)
            for i, row in enumerate(rows):
                share, error = weight[row] / len(minibatch), values[i, 0] - target[row]
                loss += share * error * error
                values[i, 0] = share * value_weight * 2 * error
            backward(state[_PARAMETERS], sizes, work, len(rows), state[_GRADIENT], scratch)
        norm += adam_step(state, adam_steps + update + 1, rate, max_norm)
    return loss, norm
