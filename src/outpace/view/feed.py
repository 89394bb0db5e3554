"""Pack a stream's newest frames for the page: a length, JSON, and then the pictures."""

from __future__ import annotations

import json
import math
import time
from typing import Any

import cv2

from outpace.footage.desk import Desk, Values
from outpace.footage.pictures import MOST_BARS, Painter, Picture
from outpace_worker.filming.spool import LIVE, Reel, read
from outpace_worker.spec import Spec

_LOSSLESS_PIXELS = 200 * 200  # A small picture is shown enlarged, where JPEG's flaws would show.


class Feed:
    def __init__(self, desk: Desk, spec: Spec) -> None:
        self._desk, self._spec, self._painter = desk, spec, Painter(spec)

    def since(self, stream: int, after: str) -> bytes:
        """Asking is what keeps the frames coming. `after` is the `cursor` of the last answer."""
        self._desk.wish(stream)
        frames: list[dict[str, Any]] = []
        pictures: list[bytes] = []
        for path in self._desk.reels(LIVE, stream):
            if path.stem <= after:
                continue
            values = self._desk.values(path)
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

    def _frames(self, reel: Reel, values: Values, pictures: list[bytes]) -> list[dict[str, Any]]:
        def packed(picture: Picture) -> int:
            pictures.append(_encoded(picture))
            return len(pictures[-1])

        frames = []
        for frame, value, is_exact in zip(reel.frames, *values, strict=True):
            if reel.has_missed_the_scene_of(frame):
                continue
            scene = self._painter.scene(frame)
            frames.append(
                {
                    "take": str(reel.take),
                    "step": frame.step,
                    "age": time.time() - frame.time,  # The viewer's clock may differ.
                    "fps": reel.fps,
                    "is_real_time": reel.is_real_time,
                    "cost": reel.cost,
                    "action": frame.action and frame.action[:MOST_BARS],
                    "reward": frame.reward,
                    "value": value,
                    "is_exact": is_exact,
                    "ending": frame.ending,
                    "numbers": self._painter.numbers(frame),
                    "views": [(k, packed(view)) for k, view in self._painter.views(frame).items()],
                    "scene": None if scene is None else packed(scene),
                    "why_no_scene": reel.why_no_scene,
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
