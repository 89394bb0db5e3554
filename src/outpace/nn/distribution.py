"""The action distribution: a Gaussian for each continuous part, a categorical for each branch.

An action in the policy's units has its continuous parts first, where -1 and 1 are the env's
bounds, and then the index that was picked in each branch.
"""

from __future__ import annotations

import math

import numpy as np

from outpace.utils.jit import Array, helper, kernel
from outpace_worker.envs.actions import UNBOUNDED
from outpace_worker.spec import NUMBERS, Spec

LOG_STD_RANGE = (-5.0, 2.0)
MASKED_LOGIT = -1e9
HALF_LOG_TAU = 0.5 * math.log(math.tau)
_NOISE_CORRELATION = 0.9  # Between one step's slow noise and the next one's.
_HOLD_STEPS = 7  # On average. Random choices that change at every step would cancel out.
_NEAR_TIE = math.log(3)  # Less likely choices are not held, since repeated mistakes end episodes.

# One action dimension. The env gets clip(centre + half_range * action). If continuous, choices = 0.
_PART = np.dtype(
    [
        *((name, np.float64) for name in ("centre", "half_range", "low", "high")),
        ("choices", np.int64),
    ]
)


def action_parts(spec: Spec) -> Array:
    parts = []
    for field in spec.actions:
        if field.kind == NUMBERS:
            # So that the end values of an integer Box are as likely as the others after rounding.
            margin = 0.0 if field.dtype.startswith("float") else 0.5
            for low, high in zip(field.low, field.high, strict=True):
                if max(abs(low), abs(high)) < UNBOUNDED:
                    parts.append(((low + high) / 2, (high - low) / 2 + margin, low, high, 0))
                else:  # Centre it near zero, but away from its one bound if it has one.
                    parts.append((min(max(0.0, low + 1), high - 1), 1.0, low, high, 0))
        else:
            ends = zip(field.low, field.high, field.choices, strict=True)
            parts += [(low, 1.0, low, high, choices) for low, high, choices in ends]
    return np.array(parts, _PART)


def in_policy_units(parts: Array, env_actions: Array) -> Array:
    half_range = np.where(parts["half_range"] > 0, parts["half_range"], 1.0)
    return np.asarray((env_actions - parts["centre"]) / half_range, np.float32)


@kernel
def sample_actions(
    outputs: Array,
    log_std: Array,
    parts: Array,
    generators: Array,
    slow_noise: Array,
    held_draws: Array,
    version: int,
    table: Array,
    actions: Array,
    invalid_actions: Array,
    start: int,
    env_actions: Array,
) -> None:
    """Choose an action for each row from `start` on. With no generators, the choice is greedy.

    `slow_noise` is empty, or holds each trajectory's part of the noise that is correlated in time.
    `held_draws` is empty, or holds the random numbers that break its near ties for several steps.
    This overwrites `outputs`.
    """
    continuous, explore = len(log_std), len(generators) > 0
    for i in range(len(outputs)):
        row, log_prob, spare = start + i, 0.0, 0.0
        trajectory = table[row]["trajectory"]
        for j in range(continuous):
            noise = spare
            if len(slow_noise):
                noise = _correlated_normal(generators, slow_noise, trajectory, j)
            elif explore and j % 2 == 0:
                noise, spare = _two_normals(generators, trajectory)
            std = math.exp(log_std[j])
            actions[row, j] = outputs[i, j] + std * noise
            noise = (actions[row, j] - outputs[i, j]) / std  # The learner sees it rounded too.
            log_prob -= 0.5 * noise * noise + log_std[j] + HALF_LOG_TAU
        first = continuous
        for j in range(continuous, len(parts)):
            stop = first + parts[j]["choices"]
            log_softmax(outputs, i, first, stop, invalid_actions, row, continuous)
            picked = first
            for k in range(first, stop):
                picked = k if outputs[i, k] > outputs[i, picked] else picked
            if explore:
                best = picked
                picked = _pick(outputs, i, first, stop, _uniform(generators, trajectory), best)
                if len(held_draws):
                    draw = _held_draw(generators, held_draws, trajectory, j)
                    held = _pick(outputs, i, first, stop, draw, best)
                    if min(outputs[i, picked], outputs[i, held]) > outputs[i, best] - _NEAR_TIE:
                        picked = held
            actions[row, j] = picked - first
            log_prob += outputs[i, picked]
            first = stop
        table[row]["log_prob"], table[row]["version"] = log_prob, version
        for j in range(len(parts)):
            part = parts[j]
            scaled = part["centre"] + part["half_range"] * actions[row, j]
            env_actions[i, j] = min(max(scaled, part["low"]), part["high"])


@helper
def log_prob_and_entropy(
    outputs: Array,
    log_std: Array,
    branches: Array,
    actions: Array,
    invalid_actions: Array,
    rows: Array,
) -> tuple[Array, Array]:
    """Each row's log-probability and entropy. `outputs` is left as `log_prob_backward` needs it."""
    continuous = len(log_std)
    log_prob, entropy = np.zeros(len(rows), np.float64), np.zeros(len(rows), np.float64)
    inverse_std, constant = _inverse_std(log_std), 0.0
    for j in range(continuous):
        constant += log_std[j] + HALF_LOG_TAU
    for i in range(len(rows)):
        row, squares = rows[i], 0.0
        for j in range(continuous):
            outputs[i, j] = noise = (actions[row, j] - outputs[i, j]) * inverse_std[j]
            squares += noise * noise
        log_prob[i], entropy[i] = -0.5 * squares - constant, 0.5 * continuous + constant
        first = continuous
        for branch in range(len(branches)):
            stop = first + branches[branch]
            entropy[i] += log_softmax(outputs, i, first, stop, invalid_actions, row, continuous)
            log_prob[i] += outputs[i, first + int(actions[row, continuous + branch])]
            first = stop
    return log_prob, entropy


@helper
def log_prob_backward(
    outputs: Array,
    log_std: Array,
    branches: Array,
    actions: Array,
    rows: Array,
    d_log_prob: Array,
    d_entropy: Array,
    d_log_std: Array,
) -> None:
    """The backward pass: replace `outputs` with its derivative, and add to `d_log_std`."""
    continuous, inverse_std = len(log_std), _inverse_std(log_std)
    for i in range(len(rows)):
        by_log_prob, by_entropy = np.float32(d_log_prob[i]), np.float32(d_entropy[i])
        for j in range(continuous):
            noise = outputs[i, j]
            outputs[i, j] = by_log_prob * noise * inverse_std[j]
            d_log_std[j] += by_log_prob * (noise * noise - np.float32(1)) + by_entropy
        first = continuous
        for branch in range(len(branches)):
            stop, entropy = first + branches[branch], np.float32(0)
            for k in range(first, stop if by_entropy else first):
                entropy -= np.exp(outputs[i, k]) * outputs[i, k]
            for k in range(first, stop):
                log_p = outputs[i, k]
                outputs[i, k] = -np.exp(log_p) * (by_log_prob + by_entropy * (log_p + entropy))
            outputs[i, first + int(actions[rows[i], continuous + branch])] += by_log_prob
            first = stop


@helper
def _inverse_std(log_std: Array) -> Array:
    inverse = np.empty(len(log_std), np.float32)
    for j in range(len(log_std)):
        inverse[j] = np.exp(-log_std[j])
    return inverse


@helper
def log_softmax(
    outputs: Array, i: int, first: int, stop: int, invalid_actions: Array, row: int, continuous: int
) -> float:
    """Turn one branch's logits into log-probabilities, and return its entropy."""
    largest = np.float32(-np.inf)
    for k in range(first, stop):
        if invalid_actions[row, k - continuous]:
            outputs[i, k] = MASKED_LOGIT
        largest = max(largest, outputs[i, k])
    total = weighted = np.float32(0)
    for k in range(first, stop):
        outputs[i, k] -= largest
        odds = np.exp(outputs[i, k])
        total += odds
        weighted += odds * outputs[i, k]
    log_total = np.log(total)
    for k in range(first, stop):
        outputs[i, k] -= log_total
    return float(log_total - weighted / total)


@helper
def _pick(log_probs: Array, i: int, first: int, stop: int, draw: float, best: int) -> int:
    """The choice that a uniform `draw` falls on, or `best` if rounding has left a gap."""
    for k in range(first, stop):
        draw -= math.exp(log_probs[i, k])
        if draw < 0:
            return k
    return best


@helper
def _held_draw(generators: Array, held_draws: Array, trajectory: int, j: int) -> float:
    if not held_draws[trajectory, j] or _uniform(generators, trajectory) < 1 / _HOLD_STEPS:
        held_draws[trajectory, j] = _uniform(generators, trajectory)
    return float(held_draws[trajectory, j])


@helper
def _uniform(generators: Array, trajectory: int) -> float:
    """SplitMix64. A NumPy generator costs more to pass into a kernel than the whole step does."""
    generators[trajectory] += np.uint64(0x9E3779B97F4A7C15)
    bits = generators[trajectory]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _correlated_normal(generators: Array, slow_noise: Array, trajectory: int, j: int) -> float:
    """A standard normal number. Half of its variance is new, and half changes slowly."""
    fast, change = _two_normals(generators, trajectory)
    slow_noise[trajectory, j] *= _NOISE_CORRELATION
    slow_noise[trajectory, j] += math.sqrt(1 - _NOISE_CORRELATION**2) * change
    return math.sqrt(0.5) * (fast + float(slow_noise[trajectory, j]))


@helper
def _two_normals(generators: Array, trajectory: int) -> tuple[float, float]:
    """Marsaglia's polar method."""
    while True:
        x, y = 2 * _uniform(generators, trajectory) - 1, 2 * _uniform(generators, trajectory) - 1
        square = x * x + y * y
        if 0 < square < 1:
            scale = math.sqrt(-2 * math.log(square) / square)
            return x * scale, y * scale
