"""One frame of a video: the agent's view and the scene side by side, over a line of numbers."""

from __future__ import annotations

import math

import cv2
import numpy as np

from outpace.viewer.draw import Painter, Picture
from outpace_worker.capture.queue import Frame
from outpace_worker.envs.slots import TERMINATED
from outpace_worker.spec import Spec

_SIDE, _MARGIN, _CAPTION = 384, 8, 32  # Even, since H.264 needs even sides.
_WIDEST_SCENE = 2.5
_LEAST_REACH = 0.1  # Or a first value near zero would fill its bar.
_MOST_NAMED_BARS, _MOST_ACTIONS = 16, 6
_PAPER, _INK, _QUIET, _BAR = (18, 22, 28), (231, 234, 240), (120, 131, 150), (105, 165, 255)


class VideoFrame:
    """The first frame fixes the layout."""

    def __init__(self, spec: Spec) -> None:
        self._painter = Painter(spec)
        self._reaches = np.array([bar.reach or _LEAST_REACH for bar in self._painter.bars])
        self._scene_width: int | None = None

    def of(self, frame: Frame, value: float | None) -> Picture:
        scene = self._painter.scene(frame)
        if self._scene_width is None:
            aspect = 0 if scene is None else min(scene.shape[1] / scene.shape[0], _WIDEST_SCENE)
            self._scene_width = 2 * round(_SIDE * aspect / 2)
        width = max(_SIDE + self._scene_width + 3 * _MARGIN, 640)
        canvas = np.empty((_SIDE + _MARGIN + _CAPTION, width, 3), np.uint8)
        canvas[:] = _PAPER
        views = canvas[_MARGIN : _MARGIN + _SIDE, _MARGIN:-_MARGIN]
        self._draw_observation(views[:, :_SIDE] if self._scene_width else views, frame)
        if scene is not None and self._scene_width:
            _fit(views[:, _SIDE + _MARGIN :], scene)
        _write(canvas, _caption(frame, value), _MARGIN, len(canvas) - 11, _INK, 0.5)
        return canvas

    def _draw_observation(self, area: Picture, frame: Frame) -> None:
        pictures, numbers = list(self._painter.views(frame).values()), self._painter.numbers(frame)
        split = len(area) * 3 // 4 if pictures and numbers else len(area) * bool(pictures)
        if pictures:
            columns = math.ceil(math.sqrt(len(pictures)))
            rows = np.array_split(area[:split], -(-len(pictures) // columns))
            cells = [cell for row in rows for cell in np.array_split(row, columns, axis=1)]
            for cell, picture in zip(cells, pictures, strict=False):
                _fit(cell, picture)
        if numbers:
            self._reaches = np.maximum(self._reaches, np.abs(numbers))
            if pictures or len(numbers) > _MOST_NAMED_BARS:
                self._draw_upright_bars(area[split + _MARGIN :], numbers)
            else:
                self._draw_named_bars(area, numbers)

    def _draw_upright_bars(self, area: Picture, numbers: list[float]) -> None:
        middle, width = len(area) // 2, area.shape[1] / len(numbers)
        area[middle] = _QUIET
        for at, share in enumerate(np.divide(numbers, self._reaches)):
            top, bottom = sorted((middle, middle - round(share * (middle - 1))))
            area[top : bottom + 1, round(at * width) : math.ceil((at + 0.8) * width)] = _BAR

    def _draw_named_bars(self, area: Picture, numbers: list[float]) -> None:
        height = min(40, len(area) // len(numbers))
        first, half = (len(area) - height * len(numbers)) // 2, (area.shape[1] - 180) // 2
        for at, (bar, number) in enumerate(zip(self._painter.bars, numbers, strict=True)):
            y, middle = first + at * height + height // 2, 110 + half
            left, right = sorted((middle, middle + round(half * number / self._reaches[at])))
            area[y - 9 : y + 9, middle] = _QUIET
            area[y - 6 : y + 6, left : right + 1] = _BAR
            _write(area, bar.name[-14:], 0, y + 4, _QUIET, 0.42)
            _write(area, f"{number:.3g}", middle + half + 6, y + 4, _INK, 0.42)


def _caption(frame: Frame, value: float | None) -> str:
    if frame.action is None:
        return f"step {frame.step}   {'terminated' if frame.ending & TERMINATED else 'truncated'}"
    action = " ".join(f"{number:.3g}" for number in frame.action[:_MOST_ACTIONS])
    more = " ..." * (len(frame.action) > _MOST_ACTIONS)
    shown = "-" if value is None else f"{value:.4g}"
    return (
        f"step {frame.step:<5} reward {frame.reward:<8.4g} value {shown:<8} action {action}{more}"
    )


def _fit(area: Picture, picture: Picture) -> None:
    scale = min(area.shape[0] / picture.shape[0], area.shape[1] / picture.shape[1])
    height, width = (max(1, int(side * scale)) for side in picture.shape[:2])
    how = cv2.INTER_NEAREST if scale >= 2 else cv2.INTER_LINEAR if scale > 1 else cv2.INTER_AREA
    top, left = (area.shape[0] - height) // 2, (area.shape[1] - width) // 2
    resized = cv2.resize(np.ascontiguousarray(picture), (width, height), interpolation=how)
    area[top : top + height, left : left + width] = resized


def _write(area: Picture, text: str, x: int, y: int, ink: tuple[int, ...], size: float) -> None:
    cv2.putText(area, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, ink, 1, cv2.LINE_AA)
