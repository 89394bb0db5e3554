"""`video_every`: ask for a whole episode now and then, and make a video of it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from outpace.run.budget import Every
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.queue import EPISODE, FrameQueue, read
from outpace_worker.spec import Spec

if TYPE_CHECKING:
    from outpace.viewer.video import Video


class PeriodicVideo:
    """The first is due at once. While one is under way, no other is."""

    def __init__(
        self,
        frame_queue: FrameQueue,
        folder: Path,
        spec: Spec,
        every: Every,
        critic: Callable[[], ValueEstimator],
    ) -> None:
        self.wanted = self._count = 1  # As `Orders.episode`.
        self._frame_queue, self._folder, self._spec = frame_queue, folder, spec
        self._every, self._critic = every, critic
        self._video: Video | None = None
        self._take = 0

    def tend(self, steps: int, is_hurried: Callable[[], bool]) -> None:
        """In a hurry, it leaves the frames that are still waiting."""
        from outpace.viewer.video import Video

        if not self.wanted and self._every.is_due(steps):
            self._every.mark(steps)
            self.wanted = self._count = self._count + 1
        for path in self._frame_queue.frame_batches(EPISODE):
            if self._video and is_hurried():
                return
            frame_batch = read(path)
            path.unlink()
            if self._video is None or frame_batch.take != self._take:  # A new worker begins again.
                self.discard()
                self._folder.mkdir(exist_ok=True)
                name = f"step-{steps:012d}.mp4"
                self._video = Video(self._folder / name, self._spec, self._frame_queue.folder)
                self._take = frame_batch.take
            self._video.add(frame_batch, self._critic().estimate(frame_batch))
            if frame_batch.is_last:
                self.finish()

    def finish(self) -> None:
        """With as much of the episode as has come."""
        if self._video:
            self._video.finish()
        self._video, self.wanted = None, 0

    def discard(self) -> None:
        if self._video:
            self._video.discard()
        self._video = None
