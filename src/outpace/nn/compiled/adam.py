"""Adam and gradient clipping in compiled code, over flat arrays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from outpace.utils.jit import Array, helper, kernel

if TYPE_CHECKING:
    from outpace.nn.compiled.mlp import Trainable

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5


class Weights(NamedTuple):
    parameters: Array
    gradient: Array
    mean: Array  # Adam's two running moments.
    square: Array


@helper
def adam_step(net: Weights | Trainable, step: int, rate: float, max_norm: float) -> float:
    """Clip, apply and clear the gradient, and return its norm before clipping."""
    norm = math.sqrt(sum_of_squares(net.gradient))
    apply_gradient(net, step, rate, min(1.0, max_norm / (norm + 1e-6)))
    return norm


@kernel
def sum_of_squares(gradient: Array) -> float:
    total = 0.0
    for k in range(len(gradient)):
        total += np.float64(gradient[k]) * gradient[k]
    return total


@kernel
def apply_gradient(net: Weights | Trainable, step: int, rate: float, scale: float) -> None:
    """Take Adam's step for the gradient times `scale`, and clear the gradient."""
    parameters, gradient, mean, square = net.parameters, net.gradient, net.mean, net.square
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
def move_gradient(total: Array, part: Array) -> None:
    """Add another thread's gradient to the total, and clear it."""
    for k in range(len(part)):
        total[k] += part[k]
        part[k] = 0
