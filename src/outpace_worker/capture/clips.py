"""Decide which steps of a trajectory become frames. A clip is the frames of one request."""

from __future__ import annotations

import statistics
import time
from collections import deque
from time import perf_counter

from outpace_worker.capture.queue import EPISODE, EVERY_STEP, LIVE, Frame

FRAMES_PER_BATCH = 32  # The most in one file, so that no process holds a whole clip in memory.
MAX_LIVE_FPS = 75.0
_UNEVEN_SECONDS = 0.1  # Uneven steps may bring so much of their frames early.
_MAX_EPISODE_STEPS = 1000
_MAX_EPISODE_BYTES = 512 << 20  # All of an episode's frames may be waiting on disk at once.


class Clip:
    """Captures every step. The stepping thread fills `frames`, and another thread may empty it."""

    purpose = EVERY_STEP

    def __init__(self, trajectory: int) -> None:
        self.trajectory = trajectory
        self.id = time.time_ns()
        self.frames: deque[Frame] = deque()
        self.pending: Frame | None = None  # The frame whose action has no result yet.
        self.pending_seconds = 0.0  # What the pending frame has cost so far.
        self.is_over = False

    def wants(self, step: int) -> bool:
        return not self.is_over

    def add_step(self, frames: list[Frame]) -> None:
        """Add a step's frame. The last step of an episode also brings the final observation's."""
        self.frames.extend(frames)


class LiveClip(Clip):
    """Skips steps only if a screen could not show them, or they would take over `time_share`."""

    purpose = LIVE

    def __init__(self, trajectory: int, time_share: float) -> None:
        super().__init__(trajectory)
        self._time_share, self._due = time_share, 0.0
        # The first frame also loads the renderer, so the median must pass over it.
        self._costs = deque([0.0], maxlen=9)

    def wants(self, step: int) -> bool:
        return perf_counter() >= self._due

    def add_step(self, frames: list[Frame]) -> None:
        super().add_step(frames)
        self._costs.append(self.pending_seconds)
        interval = max(1 / MAX_LIVE_FPS, statistics.median_low(self._costs) / self._time_share)
        self._due = max(self._due, perf_counter() - _UNEVEN_SECONDS) + interval


class EpisodeClip(Clip):
    """Captures the next whole episode, for `video_every`."""

    purpose = EPISODE
    _has_started = False
    _steps = _next_step = _bytes = 0
    _requested_at_step: int | None = None

    def wants(self, step: int) -> bool:
        if self._requested_at_step is None:
            self._requested_at_step = step
        # The current episode may never end, so after a long wait start in the middle of it.
        if step == 0 or step >= self._requested_at_step + _MAX_EPISODE_STEPS:
            self._has_started = True
        return self._has_started and not self.is_over

    def add_step(self, frames: list[Frame]) -> None:
        frame = frames[0]
        if self._steps and frame.step != self._next_step:  # The env was reset in mid-episode.
            self.is_over = True
            return
        super().add_step(frames)
        self._steps, self._next_step = self._steps + 1, frame.step + 1
        self._bytes += sum(a.nbytes for a in (*frame.obs, frame.rendered) if a is not None)
        is_full = self._steps >= _MAX_EPISODE_STEPS or self._bytes > _MAX_EPISODE_BYTES
        self.is_over = bool(frame.end_flags) or is_full
