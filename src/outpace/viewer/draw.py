"""Make observations and scenes fit to be looked at: RGB pictures, and named numbers."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from outpace_worker.capture.queue import Frame
from outpace_worker.spec import Field, Spec

Picture = NDArray[np.uint8]
Pixels = NDArray[np.generic]

MOST_BARS = 256
_MOST_PLANES = 16
_WIDEST_SCALE = 1000.0  # Wider bounds say nothing of the values that occur.


class Bar(NamedTuple):
    name: str
    reach: float | None  # The largest size that its bounds allow, where they are of use.


class Painter:
    """It remembers the range of each depth, so that a colour keeps its meaning between frames."""

    def __init__(self, spec: Spec) -> None:
        self._images = spec.images
        self._ranges: dict[str, tuple[float, float]] = {}
        self.bars = _bars_of(spec.sensed_vectors)

    def views(self, frame: Frame) -> dict[str, Picture]:
        """What the agent saw, by name."""
        views: dict[str, Picture] = {}
        for field, image in zip(self._images, frame.observation[2:], strict=True):
            views |= self._of_field(field, image)
        return views

    def numbers(self, frame: Frame) -> list[float]:
        """One for each of `bars`."""
        return [float(value) for value in frame.observation[0][: len(self.bars)]]

    def scene(self, frame: Frame) -> Picture | None:
        scene = frame.scene
        if scene is None:
            return None
        scene = scene.reshape(*scene.shape[:2], -1)
        if scene.shape[2] == 1 and scene.dtype.kind == "f":
            return self._depth("the scene", scene[:, :, 0])
        colours = scene[:, :, :3] if scene.shape[2] > 1 else scene.repeat(3, axis=2)
        is_fractions = scene.dtype != np.uint8 and not (colours.astype(float) > 1).any()
        return _bytes(colours, 0.0, 1.0 if is_fractions else 255.0)

    def _of_field(self, field: Field, image: Pixels) -> dict[str, Picture]:
        name = field.key or "observation"
        if "S" in field.axes:  # The env stacks frames itself, and the newest is the last.
            image = image[:, :, -image.shape[2] // field.shape[field.axes.index("S")] :]
        channels = image.shape[2]
        if channels == 1 and (image.dtype != np.uint8 or "depth" in name.lower()):
            return {name: self._depth(name, image[:, :, 0])}
        if channels == 4 and field.axes == "HWC":
            colours = self._colours(name, field, image[:, :, :3])
            return {name: colours, f"{name}, channel 3": self._depth(f"{name}.3", image[:, :, 3])}
        if channels != 3:
            image = _tiled(image[:, :, :_MOST_PLANES])[:, :, None].repeat(3, axis=2)
        return {name: self._colours(name, field, image)}

    def _colours(self, name: str, field: Field, image: Pixels) -> Picture:
        low, high = field.low[0], field.high[0]
        is_useful = 0 < high - low <= _WIDEST_SCALE and (image.dtype == np.uint8 or high - low <= 2)
        return _bytes(image, *((low, high) if is_useful else self._range(name, image)))

    def _depth(self, name: str, plane: Pixels) -> Picture:
        """Near is warm."""
        levels = 255 - _bytes(plane, *self._range(name, plane))
        return np.asarray(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[:, :, ::-1], np.uint8)

    def _range(self, name: str, pixels: Pixels) -> tuple[float, float]:
        low, high = self._ranges.get(name, (math.inf, -math.inf))
        finite = pixels[np.isfinite(pixels)].astype(np.float64)
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        self._ranges[name] = low, high
        return (low, high) if low < high else (0.0, max(1.0, high))


def _bars_of(fields: list[Field]) -> list[Bar]:
    bars: list[Bar] = []
    for field in fields:
        name = field.key or "obs"
        for at in range(min(field.size, MOST_BARS - len(bars))):
            reach = max(abs(field.low[at]), abs(field.high[at]))
            is_useful = 0 < reach <= _WIDEST_SCALE
            bars.append(
                Bar(f"{name}[{at}]" if field.size > 1 else name, reach if is_useful else None)
            )
    return bars


def _bytes(pixels: Pixels, low: float, high: float) -> Picture:
    if pixels.dtype == np.uint8 and (low, high) == (0, 255):
        return np.asarray(pixels, np.uint8)
    scaled = (pixels.astype(np.float32) - low) * (255 / (high - low))
    return np.asarray(np.rint(np.nan_to_num(scaled).clip(0, 255)), np.uint8)


def _tiled(planes: Pixels) -> Pixels:
    height, width, count = planes.shape
    columns = math.ceil(math.sqrt(count))
    rows = -(-count // columns)
    padded = np.pad(planes, ((0, 0), (0, 0), (0, rows * columns - count)))
    grid = padded.reshape(height, width, rows, columns).transpose(2, 0, 3, 1)
    return grid.reshape(rows * height, columns * width)
