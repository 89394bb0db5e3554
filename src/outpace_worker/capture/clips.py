"""When a run of consecutive steps begins and ends, for each thing that frames are wanted for."""

from __future__ import annotations

import statistics
import time
from collections import deque
from time import perf_counter

from outpace_worker.capture.queue import EPISODE, EVERYTHING, LIVE, CaptureRequests, Frame

USUAL_FPS = 30.0
FRAMES_PER_BATCH = 32  # At most, so that no one holds a whole take in memory.
LONGEST_EPISODE = 1000  # Steps in a video that training records,
_LARGEST_EPISODE = 512 << 20  # and bytes, since its frames may all be waiting on disk at once.

_FASTEST_REAL_TIME = 75.0  # An env that names no rate, and steps faster, is not paced by a clock.
_LEAST_AHEAD, _MOST_AHEAD = 2.0, 4.0  # Seconds of playing that have been captured in advance.
_MOST_DEBT = 4.0  # Seconds that it may take to earn what one clip has spent.
_FEWEST_FRAMES, _MOST_CLIP_COST = 24, 2.0  # A clip too short to follow may spend these seconds.


class Pace:
    """One watched stream's two debts: time spent on frames, and frames that are yet to play."""

    def __init__(self, declared_fps: float | None) -> None:
        self.orders = CaptureRequests()
        self.fps = self.own_fps = declared_fps or USUAL_FPS
        self.is_real_time = False
        self.cost = 0.0  # Of a frame, lately.
        self._declared_fps = declared_fps
        self._paid_until = self._played_until = 0.0
        self._gaps: deque[float] = deque(maxlen=128)
        self._is_warm = False

    @property
    def is_due(self) -> bool:
        now = perf_counter()
        return self._paid_until <= now and self._played_until - now < _LEAST_AHEAD

    def is_spent(self, frames: int) -> bool:
        now = perf_counter()
        debt = self._paid_until - now
        is_short = frames < _FEWEST_FRAMES and debt * self.orders.share < _MOST_CLIP_COST
        return (debt > _MOST_DEBT and not is_short) or self._played_until - now > _MOST_AHEAD

    def charge(self, seconds: float) -> None:
        self._paid_until = max(self._paid_until, perf_counter()) + seconds / self.orders.share

    def count(self, cost: float, gap: float | None) -> None:
        if self._is_warm:  # The first picture also loads the renderer.
            self.charge(cost + self.orders.surcharge)
            self.cost += (cost - self.cost) / 8
        self._is_warm = True
        self._played_until = max(self._played_until, perf_counter()) + 1 / self.fps
        if gap is not None:
            self._gaps.append(max(gap - cost, 1e-6))

    def settle_fps(self) -> None:
        """The env's own rate, unless it steps more slowly than that."""
        gaps = list(self._gaps)
        if gaps:
            mean, median = sum(gaps) / len(gaps), statistics.median(gaps)
            # Long stops, as for an update, are no part of how the simulator moves.
            pace = 1 / (mean if mean < 2 * median else median)
            wanted = self._declared_fps or (pace if pace <= _FASTEST_REAL_TIME else USUAL_FPS)
            self.fps, self.is_real_time = min(wanted, pace), pace <= wanted


class Take:
    """Of every step. The stepping thread fills `frames`, and another may empty it."""

    purpose = EVERYTHING

    def __init__(self, trajectory: int, pace: Pace) -> None:
        self.trajectory, self.pace = trajectory, pace
        self.number = time.time_ns()
        self.frames: deque[Frame] = deque()
        self.pending: Frame | None = None  # Its action is under way.
        self.cost = 0.0  # Of that frame so far.
        self.count = 0
        self.is_over = False

    def wants(self, step: int) -> bool:
        return not self.is_over

    def add(self, frames: list[Frame]) -> None:
        """A step, and after an ending the final observation too."""
        self.frames.extend(frames)
        self.count += 1


class Clip(Take):
    """As many steps as its pace can afford."""

    purpose = LIVE
    _added_at: float | None = None

    def add(self, frames: list[Frame]) -> None:
        super().add(frames)
        now, before = perf_counter(), self._added_at
        self.pace.count(self.cost, None if before is None else now - before)
        self._added_at = now
        self.is_over = self.pace.is_spent(self.count)


class WholeEpisode(Take):
    purpose = EPISODE
    _has_begun = False
    _next_step = _bytes = 0
    _first_seen: int | None = None

    def wants(self, step: int) -> bool:
        if self._first_seen is None:
            self._first_seen = step
        # An episode may never end, and then any part of it will do.
        self._has_begun |= step == 0 or step >= self._first_seen + LONGEST_EPISODE
        return self._has_begun and not self.is_over

    def add(self, frames: list[Frame]) -> None:
        frame = frames[0]
        if self.count and frame.step != self._next_step:  # It was reset in mid-episode.
            self.is_over = True
            return
        super().add(frames)
        self._next_step = frame.step + 1
        self._bytes += sum(a.nbytes for a in (*frame.observation, frame.scene) if a is not None)
        is_full = self.count >= LONGEST_EPISODE or self._bytes > _LARGEST_EPISODE
        self.is_over = bool(frame.ending) or is_full
