"""Decide when a clip starts and ends. A clip is a run of consecutive steps of one trajectory."""

from __future__ import annotations

import statistics
import time
from collections import deque
from time import perf_counter

from outpace_worker.capture.queue import EPISODE, EVERY_STEP, LIVE, CaptureRequests, Frame

FRAMES_PER_BATCH = 32  # The most in one file, so that no process holds a whole clip in memory.

_DEFAULT_FPS = 30.0
_MAX_REAL_TIME_FPS = 75.0  # An env that steps faster and declares no rate is not a real-time one.
# A live clip starts when less than the first is left to play, and ends at the second.
_MIN_BUFFERED_SECONDS, _MAX_BUFFERED_SECONDS = 2.0, 4.0
# A live clip also ends once its cost would delay the next clip by this long.
_MAX_COOLDOWN_SECONDS = 4.0
# A shorter clip is hard to follow, so a clip may spend these CPU seconds to reach this length.
_MIN_CLIP_FRAMES, _MAX_SHORT_CLIP_SECONDS = 24, 2.0

_MAX_EPISODE_STEPS = 1000
_MAX_EPISODE_BYTES = 512 << 20  # All of an episode's frames may be waiting on disk at once.


class RateLimiter:
    """Keeps one live trajectory within its CPU share, and within what the page can play."""

    def __init__(self, declared_fps: float | None) -> None:
        self.requests = CaptureRequests()
        self.playback_fps = self.env_fps = declared_fps or _DEFAULT_FPS
        self.is_real_time = False
        self.frame_seconds = 0.0  # A moving average of what one frame costs.
        self._declared_fps = declared_fps
        self._cooldown_end = self._playback_end = 0.0
        self._step_intervals: deque[float] = deque(maxlen=128)
        self._is_first_frame = True

    def can_start_clip(self) -> bool:
        now = perf_counter()
        return self._cooldown_end <= now and self._playback_end - now < _MIN_BUFFERED_SECONDS

    def must_end_clip(self, frames: int) -> bool:
        now = perf_counter()
        if self._playback_end - now > _MAX_BUFFERED_SECONDS:
            return True
        cooldown = self._cooldown_end - now
        cpu_seconds = cooldown * self.requests.cpu_share
        is_too_short = frames < _MIN_CLIP_FRAMES and cpu_seconds < _MAX_SHORT_CLIP_SECONDS
        return cooldown > _MAX_COOLDOWN_SECONDS and not is_too_short

    def add_cost(self, seconds: float) -> None:
        """Delay the next clip until `seconds` of work are within the CPU share."""
        start = max(self._cooldown_end, perf_counter())
        self._cooldown_end = start + seconds / self.requests.cpu_share

    def add_frame(self, seconds: float, since_previous: float | None) -> None:
        if not self._is_first_frame:  # The first frame also loads the renderer.
            self.add_cost(seconds + self.requests.value_seconds)
            self.frame_seconds += (seconds - self.frame_seconds) / 8
        self._is_first_frame = False
        self._playback_end = max(self._playback_end, perf_counter()) + 1 / self.playback_fps
        if since_previous is not None:
            self._step_intervals.append(max(since_previous - seconds, 1e-6))

    def update_fps(self) -> None:
        """Set the playback rate to the env's own, or to its steps/s if that is lower."""
        intervals = list(self._step_intervals)
        if not intervals:
            return
        mean, median = sum(intervals) / len(intervals), statistics.median(intervals)
        # A long pause, such as for an update, says nothing about the simulator's speed.
        step_rate = 1 / (mean if mean < 2 * median else median)
        default = step_rate if step_rate <= _MAX_REAL_TIME_FPS else _DEFAULT_FPS
        target = self._declared_fps or default
        self.playback_fps, self.is_real_time = min(target, step_rate), step_rate <= target


class Clip:
    """Captures every step. The stepping thread fills `frames`, and another thread may empty it."""

    purpose = EVERY_STEP

    def __init__(self, trajectory: int, limiter: RateLimiter) -> None:
        self.trajectory, self.limiter = trajectory, limiter
        self.id = time.time_ns()
        self.frames: deque[Frame] = deque()
        self.pending: Frame | None = None  # The frame whose action has no result yet.
        self.pending_seconds = 0.0  # What the pending frame has cost so far.
        self.steps = 0
        self.is_over = False

    def wants(self, step: int) -> bool:
        return not self.is_over

    def add_step(self, frames: list[Frame]) -> None:
        """Add a step's frame. The last step of an episode also brings the final observation's."""
        self.frames.extend(frames)
        self.steps += 1


class LiveClip(Clip):
    """Captures as many steps as its rate limiter allows."""

    purpose = LIVE
    _last_step_at: float | None = None

    def add_step(self, frames: list[Frame]) -> None:
        super().add_step(frames)
        now, previous = perf_counter(), self._last_step_at
        self.limiter.add_frame(self.pending_seconds, None if previous is None else now - previous)
        self._last_step_at = now
        self.is_over = self.limiter.must_end_clip(self.steps)


class EpisodeClip(Clip):
    """Captures the next whole episode, for `video_every`."""

    purpose = EPISODE
    _has_started = False
    _next_step = _bytes = 0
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
        if self.steps and frame.step != self._next_step:  # The env was reset in mid-episode.
            self.is_over = True
            return
        super().add_step(frames)
        self._next_step = frame.step + 1
        self._bytes += sum(a.nbytes for a in (*frame.obs, frame.rendered) if a is not None)
        is_full = self.steps >= _MAX_EPISODE_STEPS or self._bytes > _MAX_EPISODE_BYTES
        self.is_over = bool(frame.end_flags) or is_full
