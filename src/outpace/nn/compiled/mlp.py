"""An MLP in compiled code: forward and backward over one flat array of parameters.

`sizes` lists the widths from input to output. Each layer stores its weights, inputs by outputs,
and then its biases. A `work` array holds every layer's output for one block of rows. Hidden layers
end in tanh, or in layer norm and ReLU. The second half of `work` then holds the norms' inputs.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from outpace.data.normalize import input_size
from outpace.nn.compiled.adam import Weights, apply_gradient, clip_scale, sum_of_squares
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
NORM_EPSILON = 1e-5

# A minimax fit of tanh(x) = x P(x^2) / Q(x^2), good to float32. Unlike libm's, it vectorises.
_TANH_RANGE = np.float32(7.9)
_P1, _P2, _P3 = np.array([1.293369938e-1, 2.959697284e-3, 1.152374765e-5], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array(
    [4.626693843e-1, 2.385090183e-2, 2.399037716e-4, 2.490040313e-7], np.float32
)
_ONE = np.float32(1)
_NO_INPUTS = np.zeros(0, np.int64)


class Trainable(NamedTuple):
    """One network, with all the memory that training it needs."""

    sizes: Array
    parameters: Array
    gradient: Array
    mean: Array  # Adam's two running moments.
    square: Array
    work: Array
    scratch: Array  # Two rows, each with room for any one layer's weights or output.
    layer_norm: bool
    unseen: Array  # The inputs that `forward_rows` replaces with zeros.

    @property
    def weights(self) -> Weights:
        return Weights(self.parameters, self.gradient, self.mean, self.square)


class Mlp:
    """The layout of a flat array of parameters. The actor's ends with its `log_std`."""

    def __init__(
        self,
        name: str,
        sizes: tuple[int, ...],
        layer_norm: bool = False,
        log_stds: int = 0,
        initial_std: float = 1.0,
        unseen: Array = _NO_INPUTS,
    ) -> None:
        self.name, self.layer_norm, self._unseen = name, layer_norm, unseen
        self.sizes = np.array(sizes, np.int64)
        self._log_stds, self._initial_std = log_stds, initial_std
        self.count = sum((n + 1) * m for n, m in pairwise(sizes)) + log_stds

    def new_parameters(self) -> Array:
        return aligned_zeros(1, self.count)[0, : self.count]

    def new_work(self, rows: int = BLOCK) -> Array:
        halves = 2 if self.layer_norm else 1
        return aligned_zeros(halves, int((rows * self.sizes + CACHE_LINE).sum())).ravel()

    def new_trainable(self, rng: np.random.Generator) -> Trainable:
        parameters, gradient, mean, square = (self.new_parameters() for _ in range(4))
        self.initialize(parameters, rng)
        work = self.new_work()
        scratch = aligned_zeros(2, max(self.count, len(work)))
        return Trainable(
            self.sizes,
            parameters,
            gradient,
            mean,
            square,
            work,
            scratch,
            self.layer_norm,
            self._unseen,
        )

    def sharing_weights(self, net: Trainable) -> Trainable:
        """For another thread: the same network, with its own gradient and working memory."""
        scratch = aligned_zeros(*net.scratch.shape)
        return net._replace(gradient=self.new_parameters(), work=self.new_work(), scratch=scratch)

    def named(self, flat: Array, name: str | None = None) -> dict[str, Array]:
        """Views of the array, with PyTorch's names and its outputs-by-inputs weights."""
        views, offset, name = {}, 0, name or self.name
        for layer, (n, m) in enumerate(pairwise(self.sizes.tolist())):
            views[f"{name}.{layer}.weight"] = flat[offset : offset + n * m].reshape(n, m).T
            views[f"{name}.{layer}.bias"] = flat[offset + n * m : offset + (n + 1) * m]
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
        views[f"{self.name}.0.weight"][:, self._unseen] = 0
        if self._log_stds:
            views["log_std"][:] = math.log(self._initial_std)


def mlps_of(network: NetworkSpec, features: int | None = None) -> list[Mlp]:
    """The actor, and the critic if there is one. An encoder in PyTorch must give its `features`."""
    if features is None:
        features = input_size(network.spec) + sum(cnn.features for cnn in network.cnns)
    inputs, layout = features + network.rnn_size, network.head.layout
    sizes = inputs, *network.hidden, layout.outputs
    actor = Mlp(
        "actor", sizes, layout.layer_norm, layout.log_stds, network.initial_std, network.critic_only
    )
    sizes = inputs + layout.critic_action_inputs, *network.hidden, layout.critic_outputs
    critic = Mlp("critic", sizes, layout.layer_norm)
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
    for layer in range(1, len(sizes)):
        y = layer_output(work, sizes, layer, rows)
        is_hidden = layer < len(sizes) - 1
        sums = _norm_input(work, sizes, layer, rows) if is_hidden and layer_norm else y
        affine(sums, x, *_layer_of(parameters, sizes, layer))
        if is_hidden and layer_norm:
            layer_norm_and_relu(y, sums)
        elif is_hidden:
            _tanh(y.reshape(y.size))
        x = y
    return x


@helper
def forward_rows(net: Trainable, inputs: Array, rows: Array) -> Array:
    x = layer_output(net.work, net.sizes, 0, len(rows))
    for i in range(len(rows)):
        for j in range(x.shape[1]):
            x[i, j] = inputs[rows[i], j]
        for j in net.unseen:
            x[i, j] = 0
    return forward(net.parameters, net.sizes, net.work, len(rows), net.layer_norm)


@helper
def backward(net: Trainable, rows: int) -> None:
    """Add to the gradient, given that the last output has been replaced by its derivative."""
    sizes, work = net.sizes, net.work
    for layer in range(len(sizes) - 1, 0, -1):
        x, d_y = layer_output(work, sizes, layer - 1, rows), layer_output(work, sizes, layer, rows)
        add_affine_gradient(*_layer_of(net.gradient, sizes, layer), x, d_y, net.scratch[0])
        if layer > 1:
            _backward_through(net, layer, rows)


@helper
def input_derivatives(net: Trainable, rows: int) -> Array:
    """As `backward`, but it returns the derivatives by the inputs and leaves the gradient alone."""
    for layer in range(len(net.sizes) - 1, 1, -1):
        _backward_through(net, layer, rows)
    return _derivatives_before(net, 1, rows)


@kernel
def add_input_derivatives(net: Trainable, total: Array) -> None:
    """After `backward`, add the derivatives by the first so many inputs to `total`."""
    derivatives = _derivatives_before(net, 1, len(total))
    for i in range(len(total)):
        for j in range(total.shape[1]):
            total[i, j] += derivatives[i, j]


@helper
def adam_step(net: Trainable, step: int, rate: float, max_norm: float) -> float:
    """Clip, apply and clear the gradient, and return its norm before clipping."""
    norm = math.sqrt(sum_of_squares(net.gradient))
    weights = Weights(net.parameters, net.gradient, net.mean, net.square)
    apply_gradient(weights, step, rate, clip_scale(norm, max_norm))
    return norm


@helper
def normalize_hidden_weights(net: Trainable) -> None:
    """Scale each hidden layer so that its units' weights have a mean square norm of 1.

    Layer norm hides the scale from the outputs. But weights that grew would learn ever more slowly.
    """
    start = 0
    for layer in range(1, len(net.sizes) - 1):
        stop = start + (net.sizes[layer - 1] + 1) * net.sizes[layer]
        parameters, squares = net.parameters[start:stop], np.float32(0)
        for k in range(len(parameters)):
            squares += parameters[k] * parameters[k]
        scale = np.float32(math.sqrt(net.sizes[layer] / squares))
        for k in range(len(parameters)):
            parameters[k] *= scale
        start = stop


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
def _derivatives_before(net: Trainable, layer: int, rows: int) -> Array:
    """The derivatives by a layer's inputs, in scratch memory."""
    weights = _layer_of(net.parameters, net.sizes, layer)[0]
    d_x: Array = net.scratch[1][: rows * len(weights)].reshape(rows, len(weights))
    times_transposed(d_x, layer_output(net.work, net.sizes, layer, rows), weights, net.scratch[0])
    return d_x


@helper
def _backward_through(net: Trainable, layer: int, rows: int) -> None:
    """Replace the output of the layer before with the derivatives by that layer's sums."""
    d_x = _derivatives_before(net, layer, rows)
    x = layer_output(net.work, net.sizes, layer - 1, rows)
    if net.layer_norm:
        layer_norm_and_relu_backward(x, d_x, _norm_input(net.work, net.sizes, layer - 1, rows))
    else:
        flat, d_flat = x.reshape(x.size), d_x.reshape(x.size)
        for k in range(len(flat)):
            flat[k] = d_flat[k] * (_ONE - flat[k] * flat[k])


@helper
def _norm_input(work: Array, sizes: Array, layer: int, rows: int) -> Array:
    return layer_output(work[len(work) // 2 :], sizes, layer, rows)


@helper
def _mean_and_scale(x: Array, i: int) -> tuple[Any, Any]:
    width = np.float32(x.shape[1])
    mean = variance = np.float32(0)
    for j in range(x.shape[1]):
        mean += x[i, j]
    mean /= width
    for j in range(x.shape[1]):
        variance += (x[i, j] - mean) * (x[i, j] - mean)
    return mean, _ONE / np.sqrt(variance / width + np.float32(NORM_EPSILON))


@helper
def layer_norm_and_relu(y: Array, x: Array) -> None:
    for i in range(len(x)):
        mean, scale = _mean_and_scale(x, i)
        for j in range(x.shape[1]):
            y[i, j] = max((x[i, j] - mean) * scale, np.float32(0))


@helper
def layer_norm_and_relu_backward(y: Array, d_y: Array, x: Array) -> None:
    """Replace the outputs `y` with the derivatives by the inputs `x`."""
    width = np.float32(x.shape[1])
    for i in range(len(x)):
        mean, scale = _mean_and_scale(x, i)
        total = along_output = np.float32(0)
        for j in range(x.shape[1]):
            derivative = d_y[i, j]
            total += derivative if y[i, j] > 0 else np.float32(0)
            along_output += derivative * y[i, j]
        shift, slope = total / width, along_output * scale / width
        for j in range(x.shape[1]):
            derivative = d_y[i, j]
            derivative = derivative if y[i, j] > 0 else np.float32(0)
            y[i, j] = scale * (derivative - shift - slope * (x[i, j] - mean))


@helper
def _layer_of(flat: Array, sizes: Array, layer: int) -> tuple[Array, Array]:
    """A layer's weights and biases. The first layer is 1."""
    offset, n, m = 0, sizes[layer - 1], sizes[layer]
    for earlier in range(1, layer):
        offset += (sizes[earlier - 1] + 1) * sizes[earlier]
    return flat[offset : offset + n * m].reshape(n, m), flat[offset + n * m : offset + (n + 1) * m]


@helper
def _round_up_to_cache_line(floats: int) -> int:
    return -(-floats // CACHE_LINE) * CACHE_LINE
