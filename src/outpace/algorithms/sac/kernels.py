"""The loss of `sac.py` in Numba, with its gradient written out.

tests/algorithms/test_off_policy.py checks that the two agree.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.algorithms.sac.head import LOG_STD_BIAS
from outpace.nn.compiled.mlp import (
    BLOCK,
    Trainable,
    backward,
    forward,
    input_derivatives,
    layer_output,
)
from outpace.nn.distribution import HALF_LOG_TAU, LOG_STD_RANGE
from outpace.utils.jit import Array, helper, kernel

_HALF_RANGE = (LOG_STD_RANGE[1] - LOG_STD_RANGE[0]) / 2


class Networks(NamedTuple):
    actor: Trainable
    critics: tuple[Trainable, ...]
    targets: tuple[Trainable, ...]


class Steps(NamedTuple):
    """Rows of a minibatch."""

    weight: Array
    reward: Array
    discount: Array
    action: Array
    noise: Array  # By row: for the next action, and then for the actor's loss.
    obs: Array
    next_obs: Array
    error: Array  # An output.


class _Sample(NamedTuple):
    action: Array
    log_prob: Array
    offset: Array  # From the mean, before tanh.
    log_std_slope: Array  # By the actor's raw output.


@kernel
def add_gradients(
    nets: Networks, steps: Steps, start: int, stop: int, temperature: float
) -> tuple[float, float, float]:
    """Return these rows' shares of the policy loss, the value loss and the entropy."""
    policy_loss = value_loss = entropy = 0.0
    for first in range(start, stop, BLOCK):
        rows = slice(first, min(first + BLOCK, stop))
        value_loss += _add_critic_gradients(nets, steps, rows, temperature)
        loss, block_entropy = _add_actor_gradient(nets, steps, rows, temperature)
        policy_loss, entropy = policy_loss + loss, entropy + block_entropy
    return policy_loss, value_loss, entropy


@helper
def _add_critic_gradients(nets: Networks, steps: Steps, rows: slice, temperature: float) -> float:
    next_obs, weight, error = steps.next_obs[rows], steps.weight[rows], steps.error[rows]
    reward, discount = steps.reward[rows], steps.discount[rows]
    sample = _sample(_actor_outputs(nets.actor, next_obs), steps.noise[rows], 0)
    next_q = _q_values(nets.targets[0], next_obs, sample.action)
    other_q = _q_values(nets.targets[1], next_obs, sample.action)
    target = np.empty(len(weight))
    for i in range(len(weight)):
        next_value = min(next_q[i, 0], other_q[i, 0]) - temperature * sample.log_prob[i]
        target[i], error[i] = reward[i] + discount[i] * next_value, 0
    loss = 0.0
    for critic in nets.critics:
        q = _q_values(critic, steps.obs[rows], steps.action[rows])
        for i in range(len(weight)):
            difference = q[i, 0] - target[i]
            error[i] += difference * difference / 2
            loss += weight[i] * difference * difference / 2
            q[i, 0] = weight[i] * difference  # The derivative.
        backward(critic, len(weight))
    return loss


@helper
def _add_actor_gradient(
    nets: Networks, steps: Steps, rows: slice, temperature: float
) -> tuple[float, float]:
    obs, weight = steps.obs[rows], steps.weight[rows]
    outputs = _actor_outputs(nets.actor, obs)
    action, log_prob, offset, log_std_slope = _sample(outputs, steps.noise[rows], 1)
    q, other_q = _q_values(nets.critics[0], obs, action), _q_values(nets.critics[1], obs, action)
    loss = entropy = 0.0
    for i in range(len(obs)):
        loss += weight[i] * (temperature * log_prob[i] - min(q[i, 0], other_q[i, 0]))
        entropy -= weight[i] * log_prob[i]
        q[i, 0], other_q[i, 0] = (-weight[i], 0) if q[i, 0] < other_q[i, 0] else (0, -weight[i])
    d_inputs = input_derivatives(nets.critics[0], len(obs))
    other_d_inputs = input_derivatives(nets.critics[1], len(obs))
    features, size = obs.shape[1], action.shape[1]
    for i in range(len(obs)):
        d_log_prob = weight[i] * temperature
        for j in range(size):
            d_action, a = d_inputs[i, features + j] + other_d_inputs[i, features + j], action[i, j]
            d_mean = d_action * (1 - a * a) + d_log_prob * 2 * a
            outputs[i, j] = d_mean
            outputs[i, size + j] = (d_mean * offset[i, j] - d_log_prob) * log_std_slope[i, j]
    backward(nets.actor, len(obs))
    return loss, entropy


@helper
def _sample(outputs: Array, noise: Array, draw: int) -> _Sample:
    rows, size = len(outputs), outputs.shape[1] // 2
    action, log_prob = np.empty((rows, size), np.float32), np.empty(rows)
    offset, log_std_slope = np.empty((rows, size)), np.empty((rows, size))
    for i in range(rows):
        total = 0.0
        for j in range(size):
            raw, normal = outputs[i, size + j] + LOG_STD_BIAS, noise[i, draw, j]
            bounded = 1 - 2 / (math.exp(2 * raw) + 1)  # tanh, which libm computes slowly.
            log_std = LOG_STD_RANGE[0] + _HALF_RANGE * (1 + bounded)
            log_std_slope[i, j] = _HALF_RANGE * (1 - bounded * bounded)
            offset[i, j] = math.exp(log_std) * normal
            unsquashed = outputs[i, j] + offset[i, j]
            decay = math.exp(-2 * abs(unsquashed))
            action[i, j] = math.copysign((1 - decay) / (1 + decay), unsquashed)
            log_slope = 2 * (math.log(2) - abs(unsquashed) - math.log(1 + decay))
            total -= 0.5 * normal * normal + log_std + HALF_LOG_TAU + log_slope
        log_prob[i] = total
    return _Sample(action, log_prob, offset, log_std_slope)


@helper
def _actor_outputs(actor: Trainable, obs: Array) -> Array:
    _set_inputs(actor, obs, 0)
    return forward(actor.parameters, actor.sizes, actor.work, len(obs), actor.layer_norm)


@helper
def _q_values(critic: Trainable, obs: Array, action: Array) -> Array:
    _set_inputs(critic, obs, 0)
    _set_inputs(critic, action, obs.shape[1])
    return forward(critic.parameters, critic.sizes, critic.work, len(obs), critic.layer_norm)


@helper
def _set_inputs(net: Trainable, values: Array, first_column: int) -> None:
    inputs = layer_output(net.work, net.sizes, 0, len(values))
    for i in range(len(values)):
        row = inputs[i, first_column:]
        for j in range(values.shape[1]):
            row[j] = values[i, j]
