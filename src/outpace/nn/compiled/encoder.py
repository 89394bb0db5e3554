"""The built-in encoder in compiled code: the vector's inputs, followed by each CNN's features."""

from __future__ import annotations

import copy
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from outpace.data.normalize import Normalizer, input_size
from outpace.data.rollout import Rollout
from outpace.nn.cnn import initial_weights
from outpace.nn.compiled import cnn
from outpace.nn.compiled.adam import Weights
from outpace.nn.compiled.matmul import CACHE_LINE, aligned_zeros
from outpace.nn.compiled.pixels import Frames, PixelScale
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array

_NO_SHIFTS = np.zeros((0, 2), np.int64)


class Observed(NamedTuple):
    """Many rows' observations, and room for their features."""

    images: list[Frames]
    scales: list[PixelScale]
    features: Array  # It begins with the vector's inputs, which are already in place.


class CompiledEncoder:
    """All the CNNs' parameters are in one flat array. With no CNN, that is empty."""

    def __init__(self, network: NetworkSpec, learns: bool) -> None:
        self._layers, self._learns = network.cnns, learns
        self._grids = network.grids
        self._cnns = [cnn.Cnn(each, network.spec.frame_stack) for each in self._layers]
        *self._columns, self.width = accumulate(
            (each.features for each in self._cnns), initial=input_size(network.spec)
        )
        sizes = (-(-each.count // CACHE_LINE) * CACHE_LINE for each in self._cnns)
        edges = list(accumulate(sizes, initial=0))
        self._spans = [slice(*pair) for pair in pairwise(edges)]
        self.weights = Weights(*aligned_zeros(4, edges[-1]))
        self._works = [each.new_work(learns) for each in self._cnns]

    def initialize(self, seed: int) -> None:
        self.load(initial_weights(self._layers, seed))

    def load(self, weights: dict[str, Array]) -> None:
        for name, view in self.named(self.weights.parameters).items():
            view[...] = weights[name]

    def named(self, flat: Array) -> dict[str, Array]:
        """Views of the array, under PyTorch's names."""
        views: dict[str, Array] = {}
        for image, (each, span) in enumerate(zip(self._cnns, self._spans, strict=True)):
            views |= each.named(flat[span], image)
        return views

    def sharing_weights(self) -> CompiledEncoder:
        """For another thread: the same encoder, with its own gradient and working memory."""
        other, gradient = copy.copy(self), aligned_zeros(1, len(self.weights.gradient))[0]
        other.weights = self.weights._replace(gradient=gradient)
        other._works = [each.new_work(self._learns) for each in self._cnns]
        return other

    def scales(self, normalizer: Normalizer) -> list[PixelScale]:
        images = [PixelScale.of(normalizer, index) for index in range(len(normalizer.spec.images))]
        return images + [PixelScale.unchanged(columns[0].size) for columns in self._grids]

    def observed(self, inputs: Array, images: list[Frames], scales: list[PixelScale]) -> Observed:
        images = images + [_grid_frames(inputs, columns) for columns in self._grids]
        if not images:
            return Observed(images, scales, inputs)
        features = np.empty((len(inputs), self.width), np.float32)
        features[:, : inputs.shape[1]] = inputs
        return Observed(images, scales, features)

    def encode(self, observed: Observed, rows: Array) -> None:
        """Write these rows' features."""
        for index, arguments in enumerate(self._arguments(observed)):
            for first in range(0, max(1, len(rows)), cnn.BLOCK):  # No rows is a warm-up.
                block = rows[first : first + cnn.BLOCK]
                cnn.forward(*arguments, block, observed.features, self._columns[index])

    def backward(self, observed: Observed, rows: Array, d_features: Array) -> None:
        """Add to the gradient, right after `encode` for the same rows. They must fit in a block."""
        for index, arguments in enumerate(self._arguments(observed)):
            gradient = self.weights.gradient[self._spans[index]]
            cnn.backward(*arguments, rows, d_features, self._columns[index], gradient)

    def _arguments(
        self, observed: Observed
    ) -> list[tuple[cnn.Layout, Array, cnn.Work, Frames, PixelScale]]:
        parts = self._cnns, self._spans, self._works, observed.images, observed.scales
        return [
            (each.layout, self.weights.parameters[span], work, frames, scale)
            for each, span, work, frames, scale in zip(*parts, strict=True)
        ]


def _grid_frames(inputs: Array, columns: Array) -> Frames:
    stored = inputs.take(columns, axis=1).reshape(-1, *columns.shape[1:])
    return Frames(stored, np.arange(len(stored)).reshape(-1, len(columns)), _NO_SHIFTS)


def frames_of(rollout: Rollout, start: int, stop: int) -> list[Frames]:
    if not (images := rollout.observations.images):
        return []
    stacks = rollout.frames(np.arange(start, stop))
    return [Frames(stored, stacks, _NO_SHIFTS) for stored in images]
