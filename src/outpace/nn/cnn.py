"""The layers of the built-in CNNs. PyTorch and the compiled code both build theirs from these."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.config.algorithms import SMALL_IMAGE
from outpace.utils.jit import Array
from outpace_worker.spec import Field

_MAX_CELLS = 64  # In the last feature map. Each adds thousands of weights to the layer after it.


class Convolution(NamedTuple):
    """It is followed by ReLU."""

    channels: int  # Of its output. The compiled code needs a multiple of 16.
    size: int
    stride: int
    input_shape: tuple[int, int, int]  # Height, width and channels.

    @property
    def output_shape(self) -> tuple[int, int, int]:
        height, width = (
            1 + math.ceil(max(0, side - self.size) / self.stride) for side in self.input_shape[:2]
        )
        return height, width, self.channels

    @property
    def padded_shape(self) -> tuple[int, int, int]:
        """The input with zeros below and to the right, so that no pixel is left out."""
        height, width = ((side - 1) * self.stride + self.size for side in self.output_shape[:2])
        return height, width, self.input_shape[2]


class CnnLayers(NamedTuple):
    """Convolutions, and then a linear layer with layer norm and ReLU."""

    convolutions: tuple[Convolution, ...]
    features: int

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        """As in PyTorch."""
        cells = math.prod(self.convolutions[-1].output_shape)
        shapes = [(c.channels, c.input_shape[2], c.size, c.size) for c in self.convolutions]
        return [*shapes, (self.features, cells)]

    @property
    def multiply_adds(self) -> int:
        """For one observation."""
        uses = [math.prod(each.output_shape[:2]) for each in self.convolutions] + [1]
        return sum(n * math.prod(shape) for n, shape in zip(uses, self.weight_shapes, strict=True))


def cnn_layers(name: str, field: Field, frame_stack: int) -> CnnLayers:
    """The small CNN's patches do not overlap, so it reads each pixel once and averages none."""
    height, width, channels = field.stored_shape
    patch = 4 if min(height, width) >= SMALL_IMAGE else 2
    wanted, features = [(16, patch, patch), (32, 3, 3)], 128
    if name == "large":
        wanted, features = [(32, 2 * patch, patch), (64, 4, 2), (64, 3, 1)], 256
    return _layers((height, width, channels * frame_stack), wanted, features)


def grid_layers(frames: int, height: int, width: int, channels: int) -> CnnLayers:
    """Each cell matters, so the first patches overlap. It is narrow, as such envs are fast."""
    return _layers((height, width, channels * frames), [(16, 3, 1), (16, 2, 2)], 64)


def board_layers(frames: int, height: int, width: int, channels: int) -> CnnLayers:
    """For a grid in a game of turns, where one cell in a wide pattern can decide the game."""
    return _layers((height, width, channels * frames), [(48, 3, 1), (96, 2, 1)], 192)


def _layers(
    shape: tuple[int, int, int], wanted: list[tuple[int, int, int]], features: int
) -> CnnLayers:
    convolutions = []
    while wanted or shape[0] * shape[1] > _MAX_CELLS:
        convolutions.append(Convolution(*(wanted.pop(0) if wanted else (shape[2], 2, 2)), shape))
        shape = convolutions[-1].output_shape
    return CnnLayers(tuple(convolutions), features)


def weight_name(image: int, layer: int) -> str:
    """Without its ending, which is ".weight" or ".bias"."""
    return f"encoder.cnns.{image}.layers.{layer}"


def initial_weights(cnns: list[CnnLayers], seed: int) -> dict[str, Array]:
    """The biases are not zero, or the mean image would leave no gradient at all."""
    rng, weights = np.random.default_rng([seed, 1]), {}
    for image, cnn in enumerate(cnns):
        for layer, shape in enumerate(cnn.weight_shapes):
            name, std = weight_name(image, layer), math.sqrt(2 / math.prod(shape[1:]))
            weights[f"{name}.weight"] = std * rng.standard_normal(shape, np.float32)
            weights[f"{name}.bias"] = rng.uniform(-0.1, 0.1, shape[0]).astype(np.float32)
    return weights
