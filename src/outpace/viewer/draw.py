"""Convert observations and rendered frames to RGB images and named numbers."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from outpace_worker.capture.queue import Frame
from outpace_worker.spec import Field, Spec

RgbImage = NDArray[np.uint8]
Pixels = NDArray[np.generic]

MAX_BARS = 256
_MAX_TILED_CHANNELS = 16
_MAX_USEFUL_BOUND = 1000.0  # Wider bounds say nothing about the values that occur.


class Bar(NamedTuple):
    name: str
    limit: float | None  # The largest absolute value that the space allows, if that is useful.


class FrameDrawer:
    """Remembers the range of each depth image, so that a colour means the same in every frame."""

    def __init__(self, spec: Spec) -> None:
        self._image_fields = spec.images
        self._ranges: dict[str, tuple[float, float]] = {}
        self.bars = _bars(spec.env_vectors)

    def obs_images(self, frame: Frame) -> dict[str, RgbImage]:
        """Return the images in the observation, by name."""
        images: dict[str, RgbImage] = {}
        for field, image in zip(self._image_fields, frame.obs[2:], strict=True):
            images |= self._field_images(field, image)
        return images

    def obs_numbers(self, frame: Frame) -> list[float]:
        """Return one number of the observation for each of `bars`."""
        return [float(value) for value in frame.obs[0][: len(self.bars)]]

    def rendered(self, frame: Frame) -> RgbImage | None:
        if frame.rendered is None:
            return None
        image = frame.rendered.reshape(*frame.rendered.shape[:2], -1)
        if image.shape[2] == 1 and image.dtype.kind == "f":
            return self._depth_to_rgb("render()", image[:, :, 0])
        rgb = image[:, :, :3] if image.shape[2] > 1 else image.repeat(3, axis=2)
        is_unit_range = image.dtype != np.uint8 and not (rgb.astype(float) > 1).any()
        return _to_uint8(rgb, 0.0, 1.0 if is_unit_range else 255.0)

    def _field_images(self, field: Field, image: Pixels) -> dict[str, RgbImage]:
        name = field.key or "observation"
        if "S" in field.axes:  # The env stacks frames itself, and the newest is the last.
            image = image[:, :, -image.shape[2] // field.shape[field.axes.index("S")] :]
        channels = image.shape[2]
        if channels == 1 and (image.dtype != np.uint8 or "depth" in name.lower()):
            return {name: self._depth_to_rgb(name, image[:, :, 0])}
        if channels == 4 and field.axes == "HWC":
            return {
                name: self._scale_colours(name, field, image[:, :, :3]),
                f"{name}, channel 3": self._depth_to_rgb(f"{name}.3", image[:, :, 3]),
            }
        if channels != 3:
            image = _tile_channels(image[:, :, :_MAX_TILED_CHANNELS])[:, :, None].repeat(3, axis=2)
        return {name: self._scale_colours(name, field, image)}

    def _scale_colours(self, name: str, field: Field, image: Pixels) -> RgbImage:
        low, high = field.low[0], field.high[0]
        max_width = _MAX_USEFUL_BOUND if image.dtype == np.uint8 else 2
        if not 0 < high - low <= max_width:
            low, high = self._range_so_far(name, image)
        return _to_uint8(image, low, high)

    def _depth_to_rgb(self, name: str, depth: Pixels) -> RgbImage:
        """Colour near pixels red, and far ones blue."""
        levels = 255 - _to_uint8(depth, *self._range_so_far(name, depth))
        return np.asarray(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[:, :, ::-1], np.uint8)

    def _range_so_far(self, name: str, pixels: Pixels) -> tuple[float, float]:
        low, high = self._ranges.get(name, (math.inf, -math.inf))
        finite = pixels[np.isfinite(pixels)].astype(np.float64)
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        self._ranges[name] = low, high
        return (low, high) if low < high else (0.0, max(1.0, high))


def _bars(fields: list[Field]) -> list[Bar]:
    bars: list[Bar] = []
    for field in fields:
        key = field.key or "obs"
        for index in range(min(field.size, MAX_BARS - len(bars))):
            name = f"{key}[{index}]" if field.size > 1 else key
            limit = max(abs(field.low[index]), abs(field.high[index]))
            bars.append(Bar(name, limit if 0 < limit <= _MAX_USEFUL_BOUND else None))
    return bars


def _to_uint8(pixels: Pixels, low: float, high: float) -> RgbImage:
    if pixels.dtype == np.uint8 and (low, high) == (0, 255):
        return np.asarray(pixels, np.uint8)
    scaled = (pixels.astype(np.float32) - low) * (255 / (high - low))
    return np.asarray(np.rint(np.nan_to_num(scaled).clip(0, 255)), np.uint8)


def _tile_channels(image: Pixels) -> Pixels:
    height, width, channels = image.shape
    columns = math.ceil(math.sqrt(channels))
    rows = math.ceil(channels / columns)
    padded = np.pad(image, ((0, 0), (0, 0), (0, rows * columns - channels)))
    grid = padded.reshape(height, width, rows, columns).transpose(2, 0, 3, 1)
    return grid.reshape(rows * height, columns * width)
