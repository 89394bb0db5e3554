"""The distributions of returns of `nn/atoms.py`, in compiled code."""

from __future__ import annotations

import math

import numpy as np

from outpace.utils.jit import Array, helper

_SMALLEST_EXPONENT = np.float32(-30)  # Smaller odds would make denormal gradients, which are slow.
_SQUARINGS = 5
_ONE = np.float32(1)
_TAYLOR = tuple(np.float32(1 / math.factorial(n)) for n in range(9, -1, -1))


@helper
def softmax(logits: Array) -> Array:
    """Replace each row's logits with probabilities. Returns the logarithm of each row's sum."""
    log_sums = np.empty(len(logits), np.float32)
    for i in range(len(logits)):
        row, largest, total = logits[i], logits[i, 0], np.float32(0)
        for k in range(len(row)):
            largest = row[k] if row[k] > largest else largest
        for k in range(len(row)):
            row[k] = _exp_of_negative(row[k] - largest)
            total += row[k]
        for k in range(len(row)):
            row[k] *= _ONE / total
        log_sums[i] = largest + math.log(total)
    return log_sums


@helper
def means(probs: Array, support: Array) -> Array:
    result = np.empty(len(probs), np.float32)
    for i in range(len(probs)):
        total = np.float32(0)
        for k in range(len(support)):
            total += probs[i, k] * support[k]
        result[i] = total
    return result


@helper
def add_projection(result: Array, probs: Array, support: Array, shift: float, scale: float) -> None:
    """Add one distribution to `result`, with its atoms moved to `shift + scale * support`."""
    last = len(support) - 1
    first = (shift + (scale - 1) * support[0]) * last / (support[last] - support[0])
    for k in range(len(support)):
        position = min(max(first + scale * k, 0.0), last)
        lower = max(0, min(int(position), last - 1))  # A NaN must not index outside the array.
        upper_prob = probs[k] * np.float32(position - lower)
        result[lower] += probs[k] - upper_prob
        result[lower + 1] += upper_prob


@helper
def _exp_of_negative(x: np.float32) -> np.float32:
    """Unlike libm's, it vectorises. It is good to a few parts in a million."""
    small = (_SMALLEST_EXPONENT if x < _SMALLEST_EXPONENT else x) * np.float32(0.5**_SQUARINGS)
    result = np.float32(0)
    for coefficient in _TAYLOR:
        result = result * small + coefficient
    for _ in range(_SQUARINGS):
        result *= result
    return result
