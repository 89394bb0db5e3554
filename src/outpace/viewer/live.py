"""Serve viewers' wishes: set what their frames may cost, and give those frames their values."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from outpace.viewer.mailbox import Mailbox
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.queue import LIVE, CaptureRequests, read

_FEWEST_CORES = 0.25  # Or a run that mostly waits could afford nothing, though it has time.
_MOST_OF_A_CORE = 0.5
# In shares. Rendering holds up the copies beside it, however busy the rest are.
_OF_A_STEPPER = 1.25
_KEPT_SECONDS, _WEIGHING_SECONDS = 4.0, 1.5


class Live:
    def __init__(
        self,
        mailbox: Mailbox,
        share: float,
        critic: Callable[[], ValueEstimator],
        workers: Callable[[], list[int]],
    ) -> None:
        """`share` is of the training processes' CPU time. `workers` gives their process ids."""
        self._share = share
        self._mailbox, self._critic, self._workers = mailbox, critic, workers
        self._appraised_at: dict[Path, float] = {}
        self._spent, self._frames = 0.0, 0.0  # On values, lately.
        self._surcharge = 0.0
        self._is_warm = False
        self._busy_cores = _FEWEST_CORES
        self._upkeep = 0.0  # The cores that this thread takes beyond values,
        self._unaccounted = 0.0  # and what to add to its clock for those seconds since weighing.
        self._cpu: dict[int, float] = {}
        self._weighed_at = 0.0

    def tend(self) -> CaptureRequests:
        wishes = self._mailbox.wishes()
        self._appraise_new_frame_batches()
        if not wishes:
            self._cpu = {}
            return CaptureRequests()
        self._weigh()
        allowance = self._share * max(self._busy_cores, _FEWEST_CORES)
        share = min(
            max(allowance - self._upkeep, allowance / 2),
            _OF_A_STEPPER * self._share * max(1, len(self._workers())),
            _MOST_OF_A_CORE,
        )
        return CaptureRequests(wishes, share / len(wishes), self._surcharge)

    def _appraise_new_frame_batches(self) -> None:
        for path in self._mailbox.frame_batches(LIVE):
            if path not in self._appraised_at:
                began = time.thread_time()
                frame_batch = read(path, with_scenes=False)
                self._mailbox.put_values(path, self._critic().estimate(frame_batch))
                self._appraised_at[path] = time.monotonic()
                spent = time.thread_time() - began
                self._unaccounted -= spent
                if self._is_warm:  # The first also builds the network.
                    self._spent = 0.9 * self._spent + spent
                    self._frames = 0.9 * self._frames + len(frame_batch.frames)
                self._is_warm = True
            elif time.monotonic() - self._appraised_at[path] > _KEPT_SECONDS:
                self._mailbox.discard(path)
                del self._appraised_at[path]

    def _weigh(self) -> None:
        now, before = time.monotonic(), self._cpu
        if before and now - self._weighed_at < _WEIGHING_SECONDS:
            return
        # Only now, so that orders seldom change.
        self._surcharge = self._spent / max(self._frames, 1)
        self._cpu = {0: time.process_time()}
        for pid in self._workers():
            with contextlib.suppress(psutil.Error):
                self._cpu[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        if before:
            used = sum(self._cpu[pid] - before[pid] for pid in self._cpu.keys() & before.keys())
            self._busy_cores = used / (now - self._weighed_at)
            self._upkeep = (self._unaccounted + time.thread_time()) / (now - self._weighed_at)
        self._weighed_at, self._unaccounted = now, -time.thread_time()
