"""The loss of `sac.py` in Numba, with its gradient written out.

tests/algorithms/test_sac.py checks that the two agree.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.algorithms.sac import ACTOR_STRIDE, CHOICE_TEMPERATURE, PESSIMISM
from outpace.algorithms.sac.head import LOG_STD_BIAS, SUPPORT
from outpace.nn.compiled.atoms import add_projection, means, softmax
from outpace.nn.compiled.mlp import (
    BLOCK,
    Trainable,
    add_input_derivatives,
    backward,
    forward,
    forward_rows,
    input_derivatives,
    layer_output,
)
from outpace.nn.distribution import HALF_LOG_TAU, LOG_STD_RANGE, log_softmax
from outpace.utils.jit import Array, helper, kernel

_HALF_RANGE = (LOG_STD_RANGE[1] - LOG_STD_RANGE[0]) / 2
# The sums that `add_gradients` returns.
POLICY_LOSS, VALUE_LOSS, ENTROPY, CHOICE_ENTROPY, SUMS = range(5)


class Networks(NamedTuple):
    actor: Trainable
    critics: tuple[Trainable, ...]
    targets: tuple[Trainable, ...]
    branches: Array  # The number of choices in each discrete branch.
    log_temperature: Array


class Steps(NamedTuple):
    """The rows of a minibatch."""

    reward: Array
    discount: Array
    action: Array
    invalid_actions: Array
    next_invalid_actions: Array
    noise: Array
    obs: Array  # The features.
    next_obs: Array
    d_obs: Array  # It gets the derivatives by the features, unless it is empty.
    least_odds: float
    expert_action: Array
    imitation: Array
    value_weight: float
    encoder_share: float


class _Sample(NamedTuple):
    action: Array  # As the critic reads it.
    log_prob: Array  # Of the continuous actions.
    offset: Array  # From the mean, before tanh.
    log_std_slope: Array  # By the actor's raw output.
    choice_entropy: float  # Summed over the rows.


@kernel
def add_gradients(nets: Networks, steps: Steps, start: int, stop: int) -> Array:
    """Add these rows' shares of the minibatch's gradients, and return their shares of its means."""
    sums, count = np.zeros(SUMS), len(steps.reward)
    for first in range(start, stop, BLOCK):
        rows = np.arange(first, min(first + BLOCK, stop))
        sums[VALUE_LOSS] += _add_critic_gradients(nets, steps, rows, steps.value_weight / count)
    start += -start % ACTOR_STRIDE
    for first in range(start, stop, BLOCK * ACTOR_STRIDE):
        rows = np.arange(first, min(first + BLOCK * ACTOR_STRIDE, stop), ACTOR_STRIDE)
        _add_actor_gradient(nets, steps, rows, 1 / math.ceil(count / ACTOR_STRIDE), sums)
    return sums


@helper
def _add_critic_gradients(nets: Networks, steps: Steps, rows: Array, weight: float) -> float:
    target = _target_distribution(nets, steps, rows)
    action = _with_one_hots(steps.action, rows, nets.branches)
    loss, share = 0.0, np.float32(weight / len(nets.critics))
    for critic in nets.critics:
        outputs = _critic_logits(critic, steps.obs, rows, action)
        for i in range(len(rows)):
            total = np.float32(0)
            for k in range(target.shape[1]):
                total += target[i, k] * outputs[i, k]
            loss -= float(total)
        log_sums = softmax(outputs)
        for i in range(len(rows)):
            loss += log_sums[i]
            for k in range(target.shape[1]):
                outputs[i, k] = share * (outputs[i, k] - target[i, k])  # The derivative.
        backward(critic, len(rows))
        if len(steps.d_obs):
            add_input_derivatives(critic, steps.d_obs[rows[0] : rows[-1] + 1])
    return float(share * loss)


@helper
def _target_distribution(nets: Networks, steps: Steps, rows: Array) -> Array:
    outputs = forward_rows(nets.actor, steps.next_obs, rows)
    sample = _sample(outputs, nets.branches, steps.next_invalid_actions, steps.noise[0], rows)
    probs, q = _distribution(nets.targets[0], steps.next_obs, rows, sample.action)
    other_probs, other_q = _distribution(nets.targets[1], steps.next_obs, rows, sample.action)
    target = np.zeros(probs.shape, np.float32)
    for i, row in enumerate(rows):
        first_weight = np.float32(PESSIMISM if q[i] <= other_q[i] else 1 - PESSIMISM)
        for k in range(len(SUPPORT)):
            probs[i, k] = other_probs[i, k] + first_weight * (probs[i, k] - other_probs[i, k])
        add_projection(target[i], probs[i], SUPPORT, steps.reward[row], steps.discount[row])
    return target


@helper
def _add_actor_gradient(
    nets: Networks, steps: Steps, rows: Array, weight: float, sums: Array
) -> None:
    outputs = forward_rows(nets.actor, steps.obs, rows)
    sample = _sample(outputs, nets.branches, steps.invalid_actions, steps.noise[1], rows)
    probs, q = _distribution(nets.critics[0], steps.obs, rows, sample.action)
    other_probs, other_q = _distribution(nets.critics[1], steps.obs, rows, sample.action)
    temperature, mean_q = math.exp(nets.log_temperature[0]), np.empty_like(q)
    d_q = np.float32(-weight / 2)
    expert = sample.action  # Which leaves no distance.
    if steps.expert_action.shape[1]:
        expert = _with_one_hots(steps.expert_action, rows, nets.branches)
    size = sample.offset.shape[1]
    for i, row in enumerate(rows):
        mean_q[i] = (q[i] + other_q[i]) / 2 - steps.imitation[row] * _distance(
            sample.action, expert, i, size
        )
        sums[POLICY_LOSS] += weight * (temperature * sample.log_prob[i] - mean_q[i])
        sums[ENTROPY] -= weight * sample.log_prob[i]
        for k in range(len(SUPPORT)):  # The derivatives by the critics' logits.
            probs[i, k] *= d_q * (SUPPORT[k] - q[i])
            other_probs[i, k] *= d_q * (SUPPORT[k] - other_q[i])
    if size:
        d_actions = np.empty((len(rows), size))
        for i, row in enumerate(rows):
            for j in range(size):
                pull = 2 * weight * steps.imitation[row]
                d_actions[i, j] = pull * (sample.action[i, j] - expert[i, j])
        _set_gaussian_derivatives(outputs, nets, sample, d_actions, weight * temperature)
    if len(nets.branches):
        sums[CHOICE_ENTROPY] += weight * sample.choice_entropy
        _set_choice_derivatives(outputs, nets, steps, rows, sample, expert, mean_q, weight)
    backward(nets.actor, len(rows))
    if len(steps.d_obs) and steps.encoder_share:
        d_obs = np.zeros((len(rows), steps.d_obs.shape[1]), np.float32)
        add_input_derivatives(nets.actor, d_obs)
        for i, row in enumerate(rows):
            for j in range(d_obs.shape[1]):
                steps.d_obs[row, j] += steps.encoder_share * d_obs[i, j]


@helper
def _distance(action: Array, expert: Array, i: int, size: int) -> float:
    """The squared distance of the continuous actions, plus the number of choices that differ."""
    total = 0.0
    for j in range(action.shape[1]):
        difference = action[i, j] - expert[i, j]
        total += difference * (difference if j < size else action[i, j])
    return total


@helper
def _set_gaussian_derivatives(
    outputs: Array, nets: Networks, sample: _Sample, d_actions: Array, d_log_prob: float
) -> None:
    """`d_actions` has the derivatives that do not come through the critics."""
    d_inputs = input_derivatives(nets.critics[0], len(outputs))
    other_d_inputs = input_derivatives(nets.critics[1], len(outputs))
    features, size = nets.actor.sizes[0], sample.offset.shape[1]
    for i in range(len(outputs)):
        for j in range(size):
            d_action = d_actions[i, j] + d_inputs[i, features + j] + other_d_inputs[i, features + j]
            a = sample.action[i, j]
            outputs[i, j] = d_mean = d_action * (1 - a * a) + d_log_prob * 2 * a
            d_log_std = d_mean * sample.offset[i, j] - d_log_prob
            outputs[i, size + j] = d_log_std * sample.log_std_slope[i, j]


@helper
def _set_choice_derivatives(
    outputs: Array, nets: Networks, steps: Steps, rows: Array, sample: _Sample, expert: Array,
    q: Array, weight: float,
) -> None:  # fmt: skip
    """This changes `sample.action` into the action that it is compared with."""
    action, size = sample.action, sample.offset.shape[1]
    pairs = np.zeros((len(rows), 2), np.int64)  # The columns of `action`: taken, and the other.
    for i, row in enumerate(rows):
        first, taken, largest_key = size, size, -np.inf
        for choices in nets.branches:
            for k in range(first, first + choices):
                taken = k if action[i, k] else taken
            for k in range(first, first + choices):
                is_other = k != taken and not steps.invalid_actions[row, k - size]
                if is_other and steps.noise[2, row, k] > largest_key:
                    largest_key, pairs[i, 0], pairs[i, 1] = steps.noise[2, row, k], taken, k
            first += choices
        action[i, pairs[i, 0]] -= 1
        action[i, pairs[i, 1]] += 1
    _, new_q = _distribution(nets.critics[0], steps.obs, rows, action)
    _, other_new_q = _distribution(nets.critics[1], steps.obs, rows, action)
    for i in range(len(rows)):
        taken, other = size + pairs[i, 0], size + pairs[i, 1]
        gain = (new_q[i] + other_new_q[i]) / 2 - q[i]
        gain -= steps.imitation[rows[i]] * _distance(action, expert, i, size)
        wanted = min(
            max(_sigmoid(gain / CHOICE_TEMPERATURE), steps.least_odds), 1 - steps.least_odds
        )
        error = _sigmoid(outputs[i, other] - outputs[i, taken]) - wanted
        for k in range(2 * size, outputs.shape[1]):
            outputs[i, k] = 0
        if other != taken:
            outputs[i, other] = weight * (abs(gain) + CHOICE_TEMPERATURE) * error
            outputs[i, taken] = -outputs[i, other]


@helper
def _sample(
    outputs: Array, branches: Array, invalid_actions: Array, noise: Array, rows: Array
) -> _Sample:
    """This turns the logits in `outputs` into log-probabilities."""
    size, entropy = outputs.shape[1] - noise.shape[1], 0.0
    action, log_prob = np.zeros((len(rows), noise.shape[1]), np.float32), np.zeros(len(rows))
    offset, log_std_slope = np.empty((len(rows), size)), np.empty((len(rows), size))
    for i, row in enumerate(rows):
        for j in range(size):
            raw, normal = outputs[i, size + j] + LOG_STD_BIAS, noise[row, j]
            bounded = 1 - 2 / (math.exp(2 * raw) + 1)  # tanh, which libm computes slowly.
            log_std = LOG_STD_RANGE[0] + _HALF_RANGE * (1 + bounded)
            log_std_slope[i, j] = _HALF_RANGE * (1 - bounded * bounded)
            offset[i, j] = math.exp(log_std) * normal
            unsquashed = outputs[i, j] + offset[i, j]
            decay = math.exp(-2 * abs(unsquashed))
            action[i, j] = math.copysign((1 - decay) / (1 + decay), unsquashed)
            log_slope = 2 * (math.log(2) - abs(unsquashed) - math.log(1 + decay))
            log_prob[i] -= 0.5 * normal * normal + log_std + HALF_LOG_TAU + log_slope
        first = size
        for choices in branches:
            stop, picked = first + choices, first
            entropy += log_softmax(
                outputs, i, size + first, size + stop, invalid_actions, row, 2 * size
            )
            for k in range(first, stop):
                largest = outputs[i, size + picked] + noise[row, picked]
                picked = k if outputs[i, size + k] + noise[row, k] > largest else picked
            action[i, picked], first = 1, stop
    return _Sample(action, log_prob, offset, log_std_slope, entropy)


@helper
def _with_one_hots(actions: Array, rows: Array, branches: Array) -> Array:
    size = actions.shape[1] - len(branches)
    result = np.zeros((len(rows), size + branches.sum()), np.float32)
    for i, row in enumerate(rows):
        for j in range(size):
            result[i, j] = actions[row, j]
        first = size
        for branch, choices in enumerate(branches):
            result[i, first + int(actions[row, size + branch])] = 1
            first += choices
    return result


@helper
def _distribution(critic: Trainable, obs: Array, rows: Array, action: Array) -> tuple[Array, Array]:
    """The probabilities of the atoms, in the critic's working memory, and their means."""
    probs = _critic_logits(critic, obs, rows, action)
    softmax(probs)
    return probs, means(probs, SUPPORT)


@helper
def _critic_logits(critic: Trainable, obs: Array, rows: Array, action: Array) -> Array:
    inputs = layer_output(critic.work, critic.sizes, 0, len(rows))
    for i, row in enumerate(rows):
        for j in range(obs.shape[1]):
            inputs[i, j] = obs[row, j]
        for j in range(action.shape[1]):
            inputs[i, obs.shape[1] + j] = action[i, j]
    return forward(critic.parameters, critic.sizes, critic.work, len(rows), critic.layer_norm)


@helper
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-min(max(x, -30.0), 30.0)))  # The limits keep denormals away.
