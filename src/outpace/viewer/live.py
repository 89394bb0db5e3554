"""The trainer's side of the live page: set the CPU share of frames, and estimate their values."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from outpace.viewer.mailbox import Mailbox
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.queue import LIVE, CaptureRequests, read_batch

_MIN_BUSY_CORES = 0.25  # A run that mostly waits uses little CPU, but has time to spare for frames.
_MAX_CPU_SHARE = 0.5  # Of one core.
# Rendering stalls the other env instances in its process. So frames get at most this many times
# `watch_share` of a core for each process that steps envs, however busy the trainer is.
_MAX_SHARES_PER_PROCESS = 1.25
_KEEP_BATCH_SECONDS, _MEASURE_SECONDS = 4.0, 1.5


class LiveFrames:
    def __init__(
        self,
        mailbox: Mailbox,
        watch_share: float,
        estimator: Callable[[], ValueEstimator],
        worker_pids: Callable[[], list[int]],
    ) -> None:
        self._mailbox, self._watch_share = mailbox, watch_share
        self._estimator, self._worker_pids = estimator, worker_pids
        self._estimated_at: dict[Path, float] = {}  # For each batch that has its values.
        self._is_first_batch = True
        self._recent_value_seconds = self._recent_frames = 0.0  # Decaying sums.
        # The results of the last measurement:
        self._value_seconds = 0.0  # For one frame.
        self._busy_cores = _MIN_BUSY_CORES  # Used by the trainer and its workers.
        self._overhead_cores = 0.0  # Used by this thread, for anything but values.
        # The clocks at the last measurement:
        self._measured_at = 0.0
        self._process_seconds: dict[int, float] = {}
        self._accounted_thread_seconds = 0.0  # Grows by the time spent on values since.

    def poll(self) -> CaptureRequests:
        """Add values to new frames, and return the capture requests for the current viewers."""
        watched = self._mailbox.watched_trajectories()
        for path in self._mailbox.batch_paths(LIVE):
            if path not in self._estimated_at:
                self._estimate_values(path)
            elif time.monotonic() - self._estimated_at[path] > _KEEP_BATCH_SECONDS:
                self._mailbox.delete_batch(path)
                del self._estimated_at[path]
        if not watched:
            self._process_seconds = {}
            return CaptureRequests()
        if not self._process_seconds or time.monotonic() - self._measured_at >= _MEASURE_SECONDS:
            self._measure_cpu()
        return CaptureRequests(watched, self._cpu_share() / len(watched), self._value_seconds)

    def _cpu_share(self) -> float:
        """Return the share of one core that all viewers' frames may use together."""
        allowed = self._watch_share * max(self._busy_cores, _MIN_BUSY_CORES)
        return min(
            max(allowed - self._overhead_cores, allowed / 2),
            _MAX_SHARES_PER_PROCESS * self._watch_share * max(1, len(self._worker_pids())),
            _MAX_CPU_SHARE,
        )

    def _estimate_values(self, path: Path) -> None:
        start = time.thread_time()
        batch = read_batch(path, with_rendered=False)
        self._mailbox.write_values(path, self._estimator().estimate(batch))
        self._estimated_at[path] = time.monotonic()
        seconds = time.thread_time() - start
        self._accounted_thread_seconds += seconds
        if not self._is_first_batch:  # The first batch also builds the network.
            self._recent_value_seconds = 0.9 * self._recent_value_seconds + seconds
            self._recent_frames = 0.9 * self._recent_frames + len(batch.frames)
        self._is_first_batch = False

    def _measure_cpu(self) -> None:
        """Update the costs. They change only here, so that the requests are seldom rewritten."""
        now, previous = time.monotonic(), self._process_seconds
        current = {0: time.process_time()}
        for pid in self._worker_pids():
            with contextlib.suppress(psutil.Error):
                current[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        if previous:
            elapsed = now - self._measured_at
            used = sum(current[pid] - previous[pid] for pid in current.keys() & previous.keys())
            self._busy_cores = used / elapsed
            self._overhead_cores = (time.thread_time() - self._accounted_thread_seconds) / elapsed
        self._value_seconds = self._recent_value_seconds / max(self._recent_frames, 1)
        self._measured_at, self._process_seconds = now, current
        self._accounted_thread_seconds = time.thread_time()
