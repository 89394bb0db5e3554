"""An MLP in compiled code: forward, backward and Adam over one flat array of parameters.

`sizes` lists the widths from input to output. Each layer stores its weights, inputs by outputs,
and then its biases. A `work` array holds every layer's output for one block of rows. Only
tanh layers have a backward pass. Networks with layer norm learn in PyTorch.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outpace.nn.compiled.matmul import (
    CACHE_LINE,
    add_affine_gradient,
    affine,
    aligned_zeros,
    times_transposed,
)
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array, helper, kernel

BLOCK = 256  # Rows at a time, so that a block's activations stay in a core's own cache.
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5
NORM_EPSILON = 1e-5

# A minimax fit of tanh(x) = x P(x^2) / Q(x^2), good to float32. Unlike libm's, it vectorises.
_TANH_RANGE = np.float32(7.9)
_P1, _P2, _P3 = np.array([1.293369938e-1, 2.959697284e-3, 1.152374765e-5], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array(
    [4.626693843e-1, 2.385090183e-2, 2.399037716e-4, 2.490040313e-7], np.float32
)
_ONE = np.float32(1)


class Trainable(NamedTuple):
    """One network, with all the memory that training it needs."""

    sizes: Array
    parameters: Array
    gradient: Array
    mean: Array  # Adam's two running moments.
    square: Array
    work: Array
    scratch: Array  # Two rows, each with room for any one layer's weights or output.


class Mlp:
    """The layout of a flat array of parameters. The actor's ends with its `log_std`."""

    def __init__(
        self, name: str, sizes: tuple[int, ...], log_stds: int = 0, initial_std: float = 1.0
    ) -> None:
        self.name = name
        self.sizes = np.array(sizes, np.int64)
        self._log_stds, self._initial_std = log_stds, initial_std
        self.count = sum((n + 1) * m for n, m in pairwise(sizes)) + log_stds

    def new_parameters(self) -> Array:
        return aligned_zeros(1, self.count)[0, : self.count]

    def new_work(self, rows: int = BLOCK) -> Array:
        return aligned_zeros(1, int((rows * self.sizes + CACHE_LINE).sum())).ravel()

    def new_trainable(self, rng: np.random.Generator) -> Trainable:
        parameters, gradient, mean, square = (self.new_parameters() for _ in range(4))
        self.initialize(parameters, rng)
        work = self.new_work()
        scratch = aligned_zeros(2, max(self.count, len(work)))
        return Trainable(self.sizes, parameters, gradient, mean, square, work, scratch)

    def named(self, flat: Array) -> dict[str, Array]:
        """Views of the array, with PyTorch's names and its outputs-by-inputs weights."""
        views, offset = {}, 0
        for layer, (n, m) in enumerate(pairwise(self.sizes.tolist())):
            views[f"{self.name}.{layer}.weight"] = flat[offset : offset + n * m].reshape(n, m).T
            views[f"{self.name}.{layer}.bias"] = flat[offset + n * m : offset + (n + 1) * m]
            offset += (n + 1) * m
        return views | ({"log_std": flat[offset:]} if self._log_stds else {})

    def initialize(self, flat: Array, rng: np.random.Generator) -> None:
        """Orthogonal hidden layers, and a last layer of zeros.

        A new policy therefore ignores its inputs, so the first rollout can set the observation
        statistics without changing any action's probability. The hidden biases are not zero,
        or a constant observation, which normalises to zero, would leave no gradient at all.
        """
        views = self.named(flat)
        for layer, (n, m) in enumerate(pairwise(self.sizes[:-1].tolist())):
            q, r = np.linalg.qr(rng.standard_normal((max(n, m), min(n, m))))
            q *= np.sign(np.diag(r))
            views[f"{self.name}.{layer}.weight"][:] = math.sqrt(2) * (q if m >= n else q.T)
            views[f"{self.name}.{layer}.bias"][:] = rng.uniform(-0.1, 0.1, m)
        if self._log_stds:
            views["log_std"][:] = math.log(self._initial_std)


def mlps_of(network: NetworkSpec, features: int) -> list[Mlp]:
    """The actor, and the critic if there is one."""
    inputs, layout = features + network.rnn_size, network.head.layout
    sizes = inputs, *network.hidden, layout.outputs
    actor = Mlp("actor", sizes, layout.log_stds, network.initial_std)
    critic = Mlp("critic", (inputs + layout.critic_action_inputs, *network.hidden, 1))
    return [actor, critic] if layout.has_critic else [actor]


@helper
def layer_output(work: Array, sizes: Array, layer: int, rows: int) -> Array:
    """The part of `work` that holds a layer's output. Layer 0 is the input."""
    offset = 0
    for earlier in range(layer):
        offset += _round_up_to_cache_line(rows * sizes[earlier])
    return work[offset : offset + rows * sizes[layer]].reshape(rows, sizes[layer])


@helper
def forward(parameters: Array, sizes: Array, work: Array, rows: int, layer_norm: bool) -> Array:
    """Run the inputs that `work` holds through every layer, and return the last one's output."""
    x = layer_output(work, sizes, 0, rows)
    offset = 0
    for layer in range(1, len(sizes)):
        n, m = sizes[layer - 1], sizes[layer]
        y = layer_output(work, sizes, layer, rows)
        affine(y, x, *_weights_and_bias(parameters, offset, n, m))
        if layer < len(sizes) - 1 and layer_norm:
            _layer_norm_and_relu(y)
        elif layer < len(sizes) - 1:
            _tanh(y.reshape(rows * m))
        offset += (n + 1) * m
        x = y
    return x


@helper
def forward_rows(net: Trainable, inputs: Array, rows: Array) -> Array:
    x = layer_output(net.work, net.sizes, 0, len(rows))
    for i in range(len(rows)):
        for j in range(x.shape[1]):
            x[i, j] = inputs[rows[i], j]
    return forward(net.parameters, net.sizes, net.work, len(rows), False)


@helper
def backward(net: Trainable, rows: int) -> None:
    """Add to the gradient, given that the last output has been replaced by its derivative."""
    sizes, parameters, gradient, _, _, work, scratch = net
    offset = _count_weights(sizes)
    for layer in range(len(sizes) - 1, 0, -1):
        n, m = sizes[layer - 1], sizes[layer]
        offset -= (n + 1) * m
        x, d_y = layer_output(work, sizes, layer - 1, rows), layer_output(work, sizes, layer, rows)
        add_affine_gradient(*_weights_and_bias(gradient, offset, n, m), x, d_y, scratch[0])
        if layer > 1:
            weights, d_x = _weights_and_bias(parameters, offset, n, m)[0], scratch[1][: rows * n]
            times_transposed(d_x.reshape(rows, n), d_y, weights, scratch[0])
            flat = x.reshape(rows * n)
            for k in range(rows * n):
                flat[k] = d_x[k] * (_ONE - flat[k] * flat[k])


@helper
def adam_step(net: Trainable, step: int, rate: float, max_norm: float) -> float:
    """Clip, apply and clear the gradient, and return its norm before clipping."""
    _, parameters, gradient, mean, square, _, _ = net
    total = 0.0
    for k in range(len(gradient)):
        total += np.float64(gradient[k]) * gradient[k]
    norm = math.sqrt(total)
    clip_scale = np.float32(min(1.0, max_norm / (norm + 1e-6)))
    step_size = np.float32(rate / (1 - ADAM_BETAS[0] ** float(step)))
    unbias = np.float32(1 / math.sqrt(1 - ADAM_BETAS[1] ** float(step)))
    new_mean, new_square = np.float32(1 - ADAM_BETAS[0]), np.float32(1 - ADAM_BETAS[1])
    for k in range(len(gradient)):
        g = gradient[k] * clip_scale
        gradient[k] = 0
        # A moment that decays for long enough turns denormal, and those are slow.
        m = mean[k] + new_mean * (g - mean[k])
        m = m if abs(m) > np.float32(1e-30) else np.float32(0)
        v = max(square[k] + new_square * (g * g - square[k]), np.float32(1e-30))
        mean[k], square[k] = m, v
        parameters[k] -= step_size * m / (np.sqrt(v) * unbias + np.float32(ADAM_EPSILON))
    return norm


@kernel
def predict(
    parameters: Array, sizes: Array, work: Array, inputs: Array, outputs: Array, layer_norm: bool
) -> None:
    for first in range(0, len(inputs), BLOCK):
        rows = min(BLOCK, len(inputs) - first)
        x = layer_output(work, sizes, 0, rows)
        for i in range(rows):
            for j in range(x.shape[1]):
                x[i, j] = inputs[first + i, j]
        y = forward(parameters, sizes, work, rows, layer_norm)
        for i in range(rows):
            for j in range(y.shape[1]):
                outputs[first + i, j] = y[i, j]


@helper
def _tanh(values: Array) -> None:
    for k in range(len(values)):
        x = min(max(values[k], -_TANH_RANGE), _TANH_RANGE)
        s = x * x
        numerator = x * (_ONE + s * (_P1 + s * (_P2 + s * _P3)))
        values[k] = numerator / (_ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4))))


@helper
def _layer_norm_and_relu(rows: Array) -> None:
    for row in rows:
        mean = variance = np.float32(0)
        for value in row:
            mean += value
        mean /= np.float32(len(row))
        for value in row:
            variance += (value - mean) * (value - mean)
        scale = np.float32(1 / math.sqrt(variance / len(row) + NORM_EPSILON))
        for j in range(len(row)):
            row[j] = max((row[j] - mean) * scale, np.float32(0))


@helper
def _weights_and_bias(flat: Array, offset: int, n: int, m: int) -> tuple[Array, Array]:
    return flat[offset : offset + n * m].reshape(n, m), flat[offset + n * m : offset + (n + 1) * m]


@helper
def _round_up_to_cache_line(floats: int) -> int:
    return -(-floats // CACHE_LINE) * CACHE_LINE


@helper
def _count_weights(sizes: Array) -> int:
    """The number of weights and biases."""
    count = 0
    for layer in range(1, len(sizes)):
        count += (sizes[layer - 1] + 1) * sizes[layer]
    return count
