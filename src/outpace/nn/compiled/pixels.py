"""Turn stored frames into a CNN's input: normalised floats, padded, and perhaps shifted."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.data.normalize import INPUT_LIMIT, Normalizer
from outpace.utils.jit import Array, helper
from outpace_worker.spec import FLOAT32_MAX


class Frames(NamedTuple):
    """One image of the observation, for many rows."""

    stored: Array  # By frame, height, width and channel.
    stacks: Array  # For each row, its frames, oldest first.
    shifts: Array  # Empty, or for each row how far down and to the right to look.


class PixelScale(NamedTuple):
    """An input is `offset + scale * pixel`."""

    offset: Array
    scale: Array
    tail: float  # As the normaliser's, or negative if inputs are never compressed.

    @classmethod
    def of(cls, normalizer: Normalizer, index: int) -> PixelScale:
        offset, scale = normalizer.pixel_transform(index, by_pixel=True)
        is_compressed = normalizer.enabled and normalizer.spec.images[index].stored_dtype != "uint8"
        return cls(offset.ravel(), scale.ravel(), normalizer.tail if is_compressed else -1.0)

    @classmethod
    def unchanged(cls, size: int) -> PixelScale:
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), -1.0)


@helper
def write_pixels(image: Array, frames: Frames, scale: PixelScale, row: int) -> None:
    """Fill `image`, by frame, row, and column with channel. What is out of view gets zeros."""
    _, height, width, channels = frames.stored.shape
    line, down, right = width * channels, 0, 0
    if len(frames.shifts):
        down, right = frames.shifts[row, 0], frames.shifts[row, 1] * channels
    # Without padding on the right, one long loop does all the lines.
    runs, length = (1, height * line) if image.shape[2] == line else (height, line)
    for frame in range(len(image)):
        pixels = frames.stored[frames.stacks[row, frame]].reshape(height * line)
        plane = image[frame].reshape(image.shape[1] * image.shape[2])
        for run in range(runs):
            first = (run + down) * line + right
            inputs = plane[run * image.shape[2] :][:length]
            start = min(max(0, -first), length)
            stop = max(start, min(length, len(pixels) - first))
            inputs[:start], inputs[stop:] = 0, 0
            _normalize(inputs[start:stop], pixels, scale, max(0, first + start))
        start, stop = (max(0, line - right), line) if right > 0 else (0, min(line, -right))
        for y in range(height if right else 0):
            for x in range(start, stop):
                image[frame, y, x] = 0


@helper
def _normalize(inputs: Array, pixels: Array, scale: PixelScale, first: int) -> None:
    values, offsets, factors = pixels[first:], scale.offset[first:], scale.scale[first:]
    for k in range(len(inputs)):
        inputs[k] = offsets[k] + factors[k] * np.float32(values[k])
    if scale.tail < 0:
        return
    outliers = 0
    for k in range(len(inputs)):
        outliers += abs(inputs[k]) > np.float32(INPUT_LIMIT)
    for k in range(len(inputs) if outliers else 0):
        beyond = min(abs(inputs[k]), FLOAT32_MAX) - INPUT_LIMIT
        if beyond > 0:
            inputs[k] = math.copysign(INPUT_LIMIT + scale.tail * math.log1p(beyond), inputs[k])
