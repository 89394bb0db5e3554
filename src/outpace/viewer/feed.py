"""Pack a stream's newest frames for the page: a length, JSON, and then the pictures."""

from __future__ import annotations

import json
import math
import time
from typing import Any

import cv2

from outpace.viewer.draw import MOST_BARS, Painter, Picture
from outpace.viewer.mailbox import Mailbox, Values
from outpace_worker.capture.queue import LIVE, FrameBatch, read
from outpace_worker.spec import Spec

_LOSSLESS_PIXELS = 200 * 200  # A small picture is shown enlarged, where JPEG's flaws would show.


class Feed:
    def __init__(self, mailbox: Mailbox, spec: Spec) -> None:
        self._mailbox, self._spec, self._painter = mailbox, spec, Painter(spec)

    def since(self, trajectory: int, after: str) -> bytes:
        """Asking is what keeps the frames coming. `after` is the `cursor` of the last answer."""
        self._mailbox.wish(trajectory)
        frames: list[dict[str, Any]] = []
        pictures: list[bytes] = []
        for path in self._mailbox.frame_batches(LIVE, trajectory):
            if path.stem <= after:
                continue
            values = self._mailbox.values(path)
            if values is None:
                break
            after = path.stem
            try:
                frames += self._frames(read(path), values, pictures)
            except OSError:  # It was too old, and has gone.
                continue
        answer = {
            "cursor": after,
            "agents": self._spec.agents,
            "bars": self._painter.bars if frames else None,
            "action_parts": [(f.key, f.size) for f in self._spec.actions],
            "frames": frames,
        }
        header = as_json(answer)
        return b"".join([len(header).to_bytes(4, "little"), header, *pictures])

    def _frames(
        self, frame_batch: FrameBatch, values: Values, pictures: list[bytes]
    ) -> list[dict[str, Any]]:
        def packed(picture: Picture) -> int:
            pictures.append(_encoded(picture))
            return len(pictures[-1])

        frames = []
        for frame, value, is_exact in zip(frame_batch.frames, *values, strict=True):
            if frame_batch.has_missed_the_scene_of(frame):
                continue
            scene = self._painter.scene(frame)
            frames.append(
                {
                    "take": str(frame_batch.take),
                    "step": frame.step,
                    "age": time.time() - frame.time,  # The viewer's clock may differ.
                    "fps": frame_batch.fps,
                    "is_real_time": frame_batch.is_real_time,
                    "cost": frame_batch.cost,
                    "action": frame.action and frame.action[:MOST_BARS],
                    "reward": frame.reward,
                    "value": value,
                    "is_exact": is_exact,
                    "ending": frame.ending,
                    "numbers": self._painter.numbers(frame),
                    "views": [(k, packed(view)) for k, view in self._painter.views(frame).items()],
                    "scene": None if scene is None else packed(scene),
                    "why_no_scene": frame_batch.why_no_scene,
                }
            )
        return frames


def as_json(data: Any) -> bytes:
    """With null for a number that is not finite, which a browser would refuse."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [finite(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    try:
        return json.dumps(data, allow_nan=False).encode()
    except ValueError:
        return json.dumps(finite(data)).encode()


def _encoded(picture: Picture) -> bytes:
    is_small = picture.shape[0] * picture.shape[1] <= _LOSSLESS_PIXELS
    kind, options = (".png", ()) if is_small else (".jpg", (cv2.IMWRITE_JPEG_QUALITY, 88))
    return cv2.imencode(kind, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), options)[1].tobytes()
