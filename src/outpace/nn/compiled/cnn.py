"""A CNN in compiled code: forward and backward over one flat array of parameters.

Each layer stores its weights, inputs by outputs, and then its biases. An image goes through all
the convolutions by itself, while it is in the cache. The linear layer then takes the whole block.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.nn.cnn import CnnLayers, weight_name
from outpace.nn.compiled.matmul import (
    add_affine_gradient,
    affine,
    aligned_zeros,
    clear,
    transpose,
)
from outpace.nn.compiled.mlp import layer_norm_and_relu, layer_norm_and_relu_backward
from outpace.nn.compiled.patch_matmul import add_product, relu_of_product
from outpace.nn.compiled.pixels import Frames, PixelScale, write_pixels
from outpace.utils.jit import Array, helper, kernel

BLOCK = 64  # The most images in one call.
_LAYER = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("channels", "cells", "taps"),  # A tap is one input of a patch.
            "size",  # The rows of a patch.
            "weights",  # Where they begin in the parameters.
            "offsets",  # Where the layer's tables begin in `Layout.offsets`.
            *("output", "output_size"),  # Where its first output is in `Work.maps`, with padding.
        )
    ]
)


class Layout(NamedTuple):
    layers: Array  # A `_LAYER` for each convolution.
    offsets: Array  # The tables that `_tables` reads.
    linear: int  # Where the linear layer begins in the parameters.


class Work(NamedTuple):
    """One thread's memory. The padding in `image` and `maps` stays zero."""

    image: Array  # By frame, row, and column with channel.
    maps: Array  # Each convolution's outputs, for a block of images.
    sums: Array  # Of the linear layer.
    features: Array
    scratch: Array  # Four rows, each with room for any one layer's weights or block of outputs.


class Cnn:
    """Where a CNN's parameters and outputs are in memory."""

    def __init__(self, shapes: CnnLayers, frame_stack: int) -> None:
        self._shapes, self.features = shapes, shapes.features
        convolutions = shapes.convolutions
        height, width, channels = convolutions[0].padded_shape
        self._image_shape = frame_stack, height, width * channels // frame_stack
        maps = [*(each.padded_shape for each in convolutions[1:]), convolutions[-1].output_shape]
        inputs = [_indices(self._image_shape, channels // frame_stack)]
        inputs += [np.arange(math.prod(shape)).reshape(shape) for shape in maps]
        tables: list[Array] = []
        layers, self._starts = [], [0]
        for shape in shapes.weight_shapes:
            self._starts.append(self._starts[-1] + math.prod(shape) + shape[0])
        for index, each in enumerate(convolutions):
            height, width, _ = each.output_shape
            corners = inputs[index][:: each.stride, :: each.stride, 0][:height, :width]
            taps = inputs[index][: each.size, : each.size]
            outputs = inputs[index + 1][:height, :width, 0]
            layers.append((
                each.channels, corners.size, taps.size, each.size, self._starts[index],
                sum(map(len, tables)), sum(map(math.prod, maps[:index])), math.prod(maps[index]),
            ))  # fmt: skip
            rows = each.channels * np.arange(max(corners.size, taps.size))
            tables += [corners.ravel(), taps.ravel(), outputs.ravel(), rows]
        self.layout = Layout(np.array(layers, _LAYER), np.concatenate(tables), self._starts[-2])
        self.count = self._starts[-1]

    def new_work(self, learns: bool) -> Work:
        rows, sizes = BLOCK, self.layout.layers["output_size"]
        largest = max(self.count, int(sizes.max()), rows * max(sizes[-1], self.features)) * learns
        image = aligned_zeros(1, math.prod(self._image_shape))[0, : math.prod(self._image_shape)]
        return Work(
            image.reshape(self._image_shape),
            aligned_zeros(1, rows * int(sizes.sum()))[0],
            aligned_zeros(rows, self.features),
            aligned_zeros(rows, self.features),
            aligned_zeros(4, largest),
        )

    def named(self, flat: Array, image: int) -> dict[str, Array]:
        """Views of the array, with PyTorch's names and order of axes."""
        views = {}
        for layer, (outputs, inputs, *patch) in enumerate(self._shapes.weight_shapes):
            own = flat[self._starts[layer] : self._starts[layer + 1]]
            weights = own[:-outputs].reshape(*patch, inputs, outputs)
            name = weight_name(image, layer)
            views[f"{name}.weight"] = weights.transpose(-1, -2, *range(len(patch)))
            views[f"{name}.bias"] = own[-outputs:]
        return views


def _indices(shape: tuple[int, int, int], channels: int) -> Array:
    """For each row, column and stacked channel, its place in `Work.image`."""
    frames, height, _ = shape
    planes = np.arange(math.prod(shape)).reshape(frames, height, -1, channels)
    return planes.transpose(1, 2, 0, 3).reshape(height, -1, frames * channels)


@kernel
def forward(
    layout: Layout, parameters: Array, work: Work, frames: Frames, scale: PixelScale,
    rows: Array, features: Array, column: int,
) -> None:  # fmt: skip
    """Write these rows' features into the same rows of `features`, from `column` on."""
    for i, row in enumerate(rows):
        write_pixels(work.image, frames, scale, row)
        x = work.image.reshape(work.image.size)
        for layer in layout.layers:
            corners, taps, outputs, _ = _tables(layout, layer)
            y, weights = _map(work, layer, i, 1), parameters[layer["weights"] :]
            relu_of_product(y, outputs, x, corners, taps, weights, layer["channels"])
            x = y
    cells, sums = _cells(layout, work, len(rows)), work.sums[: len(rows)]
    affine(sums, cells, *_linear(layout, parameters, work))
    layer_norm_and_relu(work.features, sums)
    for i, row in enumerate(rows):
        for j in range(sums.shape[1]):
            features[row, column + j] = work.features[i, j]


@kernel
def backward(
    layout: Layout, parameters: Array, work: Work, frames: Frames, scale: PixelScale,
    rows: Array, d_features: Array, column: int, gradient: Array,
) -> None:  # fmt: skip
    """Add to the gradient, after `forward` for the same rows. `d_features` has only those."""
    d_cells = _linear_backward(layout, parameters, work, d_features, column, gradient)
    layers, transposed = layout.layers, work.scratch[0]
    for layer in layers[1:]:
        first, shape = layer["weights"], (layer["taps"], layer["channels"])
        weights = parameters[first:][: shape[0] * shape[1]].reshape(shape)
        transpose(weights, transposed[first:][: weights.size].reshape(shape[::-1]))
    image, d_y = work.image.reshape(work.image.size), work.scratch[3]
    counting = np.arange(layers[-1]["channels"])  # No layer has more.
    for i, row in enumerate(rows):
        write_pixels(work.image, frames, scale, row)
        d_map = d_cells[i]
        for index in range(len(layers) - 1, -1, -1):
            layer = layers[index]
            channels, own_gradient = layer["channels"], gradient[layer["weights"] :]
            corners, taps, outputs, dense = _tables(layout, layer)
            _relu_backward(d_y, d_map, _map(work, layer, i, 1), outputs, channels)
            _add_rows(own_gradient[len(taps) * channels :][:channels], d_y, len(corners))
            x = _map(work, layers[index - 1], i, 1) if index else image
            add_product(own_gradient, dense, x, taps, corners, d_y, channels, channels)
            if index:
                d_map, run = work.scratch[2][: len(x)], len(taps) // layer["size"]
                clear(d_map)
                for tap in range(0, len(taps), run):  # A patch's row is contiguous.
                    add_product(
                        d_map[taps[tap] :], corners, d_y, dense[: len(corners)],
                        counting[:channels], transposed[layer["weights"] + tap :], run, len(taps),
                    )  # fmt: skip


@helper
def _linear_backward(
    layout: Layout, parameters: Array, work: Work, d_features: Array, column: int, gradient: Array
) -> Array:
    """Add to the last layer's gradient, and return the derivatives by its inputs."""
    weights, count = _linear(layout, parameters, work)[0], len(d_features)
    n, m = weights.shape
    d_own, d_sums = work.scratch[1][: count * m].reshape(count, m), work.features[:count]
    for i in range(count):
        for j in range(m):
            d_own[i, j] = d_features[i, column + j]
    layer_norm_and_relu_backward(d_sums, d_own, work.sums[:count])
    cells, transposed = _cells(layout, work, count), work.scratch[0][: n * m]
    add_affine_gradient(*_linear(layout, gradient, work), cells, d_sums, transposed)
    # The tiles of `times_transposed` fit few of the widths that a feature map can have.
    transpose(weights, transposed.reshape(m, n))
    d_cells, rows = work.scratch[1][: count * n], np.arange(count)
    clear(d_cells)
    add_product(
        d_cells, rows * n, d_sums.reshape(count * m), rows * m, np.arange(m), transposed, n, n
    )
    result: Array = d_cells.reshape(count, n)
    return result


@helper
def _tables(layout: Layout, layer: Array) -> tuple[Array, Array, Array, Array]:
    """Offsets: of each patch in the input, of each tap in a patch, of each cell in the output,
    and of each row of a plain matrix with a column for each channel."""
    tables, cells, taps = layout.offsets[layer["offsets"] :], layer["cells"], layer["taps"]
    outputs = tables[cells + taps :]
    return tables[:cells], tables[cells : cells + taps], outputs[:cells], outputs[cells:]


@helper
def _map(work: Work, layer: Array, first: int, count: int) -> Array:
    """A convolution's outputs for `count` images, from the `first` on."""
    start = len(work.sums) * layer["output"] + first * layer["output_size"]
    return work.maps[start : start + count * layer["output_size"]]


@helper
def _cells(layout: Layout, work: Work, rows: int) -> Array:
    last = layout.layers[-1]
    return _map(work, last, 0, rows).reshape(rows, last["output_size"])


@helper
def _linear(layout: Layout, flat: Array, work: Work) -> tuple[Array, Array]:
    n, m = layout.layers[-1]["output_size"], work.sums.shape[1]
    own = flat[layout.linear :]
    return own[: n * m].reshape(n, m), own[n * m : (n + 1) * m]


@helper
def _relu_backward(d_y: Array, d_map: Array, y: Array, outputs: Array, channels: int) -> None:
    """Gather the derivatives by a convolution's sums, without the padding."""
    cells = len(outputs)
    run = 1  # The cells that lie next to each other, for loops long enough to vectorise.
    while run < cells and outputs[run] == run * channels:
        run += 1
    for cell in range(0, cells, run):
        target = d_y[cell * channels :][: run * channels]
        derivatives, values = d_map[outputs[cell] :], y[outputs[cell] :]
        for k in range(len(target)):
            derivative = derivatives[k]
            target[k] = derivative if values[k] > 0 else np.float32(0)


@helper
def _add_rows(total: Array, matrix: Array, rows: int) -> None:
    """Add up a flat matrix's rows. Many go side by side, since one is too short to vectorise."""
    values, sums = matrix[: rows * len(total)], np.zeros(16 * len(total), np.float32)
    for first in range(0, len(values), len(sums)):
        part = values[first : first + len(sums)]
        for k in range(len(part)):
            sums[k] += part[k]
    for first in range(0, len(sums), len(total)):
        for j in range(len(total)):
            total[j] += sums[first + j]
