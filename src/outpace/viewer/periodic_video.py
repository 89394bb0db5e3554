"""`video_every`: request a whole training episode at intervals, and make a video of it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from outpace.run.budget import IntervalTimer
from outpace.viewer.values import ValueEstimator
from outpace.viewer.video import Video
from outpace_worker.capture.queue import EPISODE, FrameQueue, read_batch
from outpace_worker.spec import Spec


class PeriodicVideo:
    """Records one episode at a time. The first is requested at once."""

    def __init__(
        self,
        frame_queue: FrameQueue,
        folder: Path,
        spec: Spec,
        every: IntervalTimer,
        estimator: Callable[[], ValueEstimator],
    ) -> None:
        self.episode_number = 1  # For `CaptureRequests`. It is zero between episodes.
        self._episodes_requested = 1
        self._queue, self._folder, self._spec = frame_queue, folder, spec
        self._every, self._estimator = every, estimator
        self._video: Video | None = None
        self._clip_id = 0
        self._named_step = -1  # The next video must get another name, or it would replace this one.

    def poll(self, steps: int, is_stopping: Callable[[], bool]) -> None:
        """Request an episode if one is due, and encode the waiting frames until the run stops."""
        if not self.episode_number and steps > self._named_step and self._every.is_due(steps):
            self._every.mark(steps)
            self._episodes_requested += 1
            self.episode_number = self._episodes_requested
        for path in self._queue.batch_paths(EPISODE):
            if self._video and is_stopping():
                return
            batch = read_batch(path)
            path.unlink()
            # A worker that was restarted begins a new clip.
            if self._video is None or batch.clip_id != self._clip_id:
                self.discard()
                self._folder.mkdir(exist_ok=True)
                name = f"step-{steps:012d}.mp4"
                self._video = Video(self._folder / name, self._spec, self._queue.folder)
                self._clip_id, self._named_step = batch.clip_id, steps
            self._video.add(batch, self._estimator().estimate(batch))
            if batch.is_last:
                self.finish()

    def finish(self) -> None:
        """Save the video, with as much of the episode as has arrived."""
        if self._video:
            self._video.finish()
        self._video, self.episode_number = None, 0

    def discard(self) -> None:
        if self._video:
            self._video.discard()
        self._video = None
