"""Turn a trajectory's newest frames into the data that the page shows."""

from __future__ import annotations

import base64
import contextlib
import time
from typing import Any

import cv2

from outpace.viewer.draw import MAX_BARS, FrameDrawer, RgbImage
from outpace.viewer.mailbox import Mailbox
from outpace.viewer.policy_frames import PolicyFrames
from outpace_worker.capture.queue import LIVE, Frame, FrameBatch, read_batch
from outpace_worker.spec import Spec

_MAX_AGE_SECONDS = 0.6
_MAX_PNG_PIXELS = 200 * 200  # The page enlarges small images, which would show JPEG's artefacts.


class Feed:
    def __init__(self, mailbox: Mailbox, spec: Spec) -> None:
        self._mailbox, self._agents, self._frames = mailbox, spec.agents, PolicyFrames(spec)
        self._drawers = {name: FrameDrawer(own) for name, own in self._frames.specs.items()}

    def frames_after(self, trajectory: int, cursor: str) -> dict[str, Any]:
        """Return the frames that follow the previous response's `cursor`, and ask for more."""
        self._mailbox.watch(trajectory)
        extra_instance = (self._mailbox.read_heartbeat() or {}).get("extra_instance")
        if extra_instance is not None:
            trajectory = extra_instance * self._agents + trajectory % self._agents
        policy, found = self._frames.policy_of(trajectory), []
        spec, drawer = self._frames.specs[policy], self._drawers[policy]
        for path in self._mailbox.batch_paths(LIVE, trajectory):
            written_at = path.stem.rpartition("-")[2]
            if written_at <= cursor:
                continue
            values = self._mailbox.read_values(path)
            if values is None:  # The trainer has not reached this batch yet.
                break
            cursor = written_at
            with contextlib.suppress(OSError):  # The trainer has just deleted this old batch.
                batch = self._frames.of(read_batch(path))
                found += [(batch, *each) for each in zip(batch.frames, *values, strict=True)]
        # A server that has fallen behind skips to the newest frames.
        found = [each for each in found if not each[0].missed_render(each[1])]
        recent = [each for each in found[:-1] if time.time() - each[1].time < _MAX_AGE_SECONDS]
        frames = [_describe(drawer, *each) for each in recent + found[-1:]]
        return {
            "cursor": cursor,
            "now": time.time(),  # The browser's clock may differ from ours.
            "agents": self._agents,
            "bars": drawer.bars if frames else None,
            "action_parts": [(field.key, field.size) for field in spec.actions],
            "frames": frames,
        }


def _describe(
    drawer: FrameDrawer, batch: FrameBatch, frame: Frame, value: float | None, is_exact: bool
) -> dict[str, Any]:
    images, rendered = drawer.obs_images(frame), drawer.rendered(frame)
    return {
        "step": frame.step,
        "time": frame.time,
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
