"""Draw a video's frames: the observation beside the rendered frame, above a line of numbers."""

from __future__ import annotations

import math

import cv2
import numpy as np

from outpace.viewer.draw import FrameDrawer, RgbImage
from outpace_worker.capture.queue import Frame
from outpace_worker.envs.slots import TERMINATED
from outpace_worker.spec import Spec

_SIDE, _MARGIN, _CAPTION_HEIGHT = 384, 8, 32  # Pixels. H.264 needs even sizes.
_MAX_ASPECT_RATIO = 2.5
_MIN_BAR_LIMIT = 0.1  # Without it, a first value near zero would fill its bar.
_MAX_NAMED_BARS, _MAX_ACTION_NUMBERS = 16, 6
_BACKGROUND, _TEXT, _MUTED, _BAR = (18, 22, 28), (231, 234, 240), (120, 131, 150), (105, 165, 255)


class VideoLayout:
    """The first frame fixes the video's size."""

    def __init__(self, spec: Spec) -> None:
        self._drawer = FrameDrawer(spec)
        self._limits = np.array([bar.limit or _MIN_BAR_LIMIT for bar in self._drawer.bars])
        self._render_width = 0
        self._background: RgbImage | None = None

    def draw(self, frame: Frame, value: float | None) -> RgbImage:
        rendered = self._drawer.rendered(frame)
        if self._background is None:
            aspect = 0 if rendered is None else rendered.shape[1] / rendered.shape[0]
            self._render_width = 2 * round(_SIDE * min(aspect, _MAX_ASPECT_RATIO) / 2)
            width = max(_SIDE + self._render_width + 3 * _MARGIN, 640)
            shape = _SIDE + _MARGIN + _CAPTION_HEIGHT, width, 3
            self._background = np.full(shape, _BACKGROUND, np.uint8)
        canvas = self._background.copy()
        area = canvas[_MARGIN : _MARGIN + _SIDE, _MARGIN:-_MARGIN]
        self._draw_obs(area[:, :_SIDE] if self._render_width else area, frame)
        if rendered is not None and self._render_width:
            _draw_image(area[:, _SIDE + _MARGIN :], rendered)
        _draw_text(canvas, _caption(frame, value), _MARGIN, len(canvas) - 11, _TEXT, 0.5)
        return canvas

    def _draw_obs(self, area: RgbImage, frame: Frame) -> None:
        images = list(self._drawer.obs_images(frame).values())
        numbers = self._drawer.obs_numbers(frame)
        images_height = 0
        if images:
            images_height = len(area) * 3 // 4 if numbers else len(area)
            columns = math.ceil(math.sqrt(len(images)))
            rows = np.array_split(area[:images_height], math.ceil(len(images) / columns))
            cells = [cell for row in rows for cell in np.array_split(row, columns, axis=1)]
            for cell, image in zip(cells, images, strict=False):
                _draw_image(cell, image)
        if numbers:
            self._limits = np.maximum(self._limits, np.abs(numbers))
            if images or len(numbers) > _MAX_NAMED_BARS:
                self._draw_vertical_bars(area[images_height + _MARGIN :], numbers)
            else:
                self._draw_named_bars(area, numbers)

    def _draw_vertical_bars(self, area: RgbImage, numbers: list[float]) -> None:
        middle, width = len(area) // 2, area.shape[1] / len(numbers)
        area[middle] = _MUTED
        for i, fraction in enumerate(np.divide(numbers, self._limits)):
            top, bottom = sorted((middle, middle - round(fraction * (middle - 1))))
            area[top : bottom + 1, round(i * width) : math.ceil((i + 0.8) * width)] = _BAR

    def _draw_named_bars(self, area: RgbImage, numbers: list[float]) -> None:
        height = min(40, len(area) // len(numbers))
        top, half_width = (len(area) - height * len(numbers)) // 2, (area.shape[1] - 180) // 2
        for i, (bar, number) in enumerate(zip(self._drawer.bars, numbers, strict=True)):
            y, middle = top + i * height + height // 2, 110 + half_width
            left, right = sorted((middle, middle + round(half_width * number / self._limits[i])))
            area[y - 9 : y + 9, middle] = _MUTED
            area[y - 6 : y + 6, left : right + 1] = _BAR
            _draw_text(area, bar.name[-14:], 0, y + 4, _MUTED, 0.42)
            _draw_text(area, f"{number:.3g}", middle + half_width + 6, y + 4, _TEXT, 0.42)


def _caption(frame: Frame, value: float | None) -> str:
    if frame.action is None:
        outcome = "terminated" if frame.end_flags & TERMINATED else "truncated"
        return f"step {frame.step}   {outcome}"
    action = " ".join(f"{number:.3g}" for number in frame.action[:_MAX_ACTION_NUMBERS])
    if len(frame.action) > _MAX_ACTION_NUMBERS:
        action += " ..."
    value_text = "-" if value is None else f"{value:.4g}"
    return f"step {frame.step:<5} reward {frame.reward:<8.4g} value {value_text:<8} action {action}"


def _draw_image(area: RgbImage, image: RgbImage) -> None:
    """Draw `image` in the centre of `area`, as large as fits."""
    scale = min(area.shape[0] / image.shape[0], area.shape[1] / image.shape[1])
    height, width = (max(1, int(side * scale)) for side in image.shape[:2])
    method = cv2.INTER_NEAREST if scale >= 2 else cv2.INTER_LINEAR if scale > 1 else cv2.INTER_AREA
    top, left = (area.shape[0] - height) // 2, (area.shape[1] - width) // 2
    resized = cv2.resize(np.ascontiguousarray(image), (width, height), interpolation=method)
    area[top : top + height, left : left + width] = resized


def _draw_text(
    area: RgbImage, text: str, x: int, y: int, colour: tuple[int, ...], size: float
) -> None:
    cv2.putText(area, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1, cv2.LINE_AA)
