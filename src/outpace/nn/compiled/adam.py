"""Adam and gradient clipping in compiled code, over flat arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outpace.utils.jit import Array, kernel

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5
# The least for one thread. It reads all the weights and has its gradient added, however few it has.
MIN_PART_ROWS, MIN_PART_IMAGES = 64, 16


class Weights(NamedTuple):
    parameters: Array
    gradient: Array
    mean: Array  # Adam's two running moments.
    square: Array


def add_up(parts: Sequence[Sequence[Weights]]) -> None:
    """Move each thread's gradients into the first thread's."""
    for part in parts[1:]:
        for total, own in zip(parts[0], part, strict=True):
            _move(total.gradient, own.gradient)


@kernel
def clip_scale(norm: float, max_norm: float) -> float:
    return min(1.0, max_norm / (norm + 1e-6))


@kernel
def sum_of_squares(gradient: Array) -> float:
    total = 0.0
    for k in range(len(gradient)):
        total += np.float64(gradient[k]) * gradient[k]
    return total


@kernel
def apply_gradient(net: Weights, step: int, rate: float, scale: float) -> None:
    """Take Adam's step for the gradient times `scale`, and clear the gradient."""
    parameters, gradient, mean, square = net
    step_size = np.float32(rate / (1 - ADAM_BETAS[0] ** float(step)))
    unbias = np.float32(1 / math.sqrt(1 - ADAM_BETAS[1] ** float(step)))
    new_mean, new_square = np.float32(1 - ADAM_BETAS[0]), np.float32(1 - ADAM_BETAS[1])
    for k in range(len(gradient)):
        g = gradient[k] * np.float32(scale)
        gradient[k] = 0
        # A moment that decays for long enough turns denormal, and those are slow.
        m = mean[k] + new_mean * (g - mean[k])
        m = m if abs(m) > np.float32(1e-30) else np.float32(0)
        v = max(square[k] + new_square * (g * g - square[k]), np.float32(1e-30))
        mean[k], square[k] = m, v
        parameters[k] -= step_size * m / (np.sqrt(v) * unbias + np.float32(ADAM_EPSILON))


@kernel
def _move(total: Array, part: Array) -> None:
    for k in range(len(part)):
        total[k] += part[k]
        part[k] = 0
