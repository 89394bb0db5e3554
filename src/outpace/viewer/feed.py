"""Turn a trajectory's newest frames into the data that the page shows."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator
from typing import Any

import cv2

from outpace.viewer.draw import MAX_BARS, FrameDrawer, RgbImage
from outpace.viewer.mailbox import FrameValues, Mailbox
from outpace.viewer.policy_frames import PolicyFrames
from outpace_worker.capture.queue import LIVE, FrameBatch, read_batch
from outpace_worker.spec import Spec

_MAX_PNG_PIXELS = 200 * 200  # The page enlarges small images, which would show JPEG's artefacts.


class Feed:
    def __init__(self, mailbox: Mailbox, spec: Spec) -> None:
        self._mailbox, self._agents, self._frames = mailbox, spec.agents, PolicyFrames(spec)
        self._drawers = {name: FrameDrawer(own) for name, own in self._frames.specs.items()}

    def frames_after(self, trajectory: int, cursor: str) -> dict[str, Any]:
        """Return the frames that follow the previous response's `cursor`, and ask for more."""
        self._mailbox.watch(trajectory)
        frames: list[dict[str, Any]] = []
        policy = self._frames.policy_of(trajectory)
        spec, drawer = self._frames.specs[policy], self._drawers[policy]
        for path in self._mailbox.batch_paths(LIVE, trajectory):
            if path.stem <= cursor:
                continue
            values = self._mailbox.read_values(path)
            if values is None:  # The trainer has not reached this batch yet.
                break
            cursor = path.stem
            try:
                batch = read_batch(path)
            except OSError:  # The trainer has just deleted this old batch.
                continue
            frames += self._describe(self._frames.of(batch), values, drawer)
        return {
            "cursor": cursor,
            "agents": self._agents,
            "bars": drawer.bars if frames else None,
            "action_parts": [(field.key, field.size) for field in spec.actions],
            "frames": frames,
        }

    def _describe(
        self, batch: FrameBatch, values: FrameValues, drawer: FrameDrawer
    ) -> Iterator[dict[str, Any]]:
        for frame, value, is_exact in zip(batch.frames, *values, strict=True):
            if batch.missed_render(frame):
                continue
            images, rendered = drawer.obs_images(frame), drawer.rendered(frame)
            yield {
                "clip_id": str(batch.clip_id),  # Too large for a JavaScript number.
                "step": frame.step,
                "age": time.time() - frame.time,  # The browser's clock may differ from ours.
                "fps": batch.playback_fps,
                "is_real_time": batch.is_real_time,
                "frame_seconds": batch.frame_seconds,
                "action": frame.action and frame.action[:MAX_BARS],
                "reward": frame.reward,
                "value": value,
                "is_exact": is_exact,
                "end_flags": frame.end_flags,
                "obs_numbers": drawer.obs_numbers(frame),
                "obs_images": [(name, _to_base64(image)) for name, image in images.items()],
                "rendered": None if rendered is None else _to_base64(rendered),
                "render_problem": batch.render_problem,
            }


def _to_base64(image: RgbImage) -> str:
    is_small = image.shape[0] * image.shape[1] <= _MAX_PNG_PIXELS
    suffix, options = (".png", ()) if is_small else (".jpg", (cv2.IMWRITE_JPEG_QUALITY, 88))
    _, encoded = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)
    return base64.b64encode(encoded.data).decode()
