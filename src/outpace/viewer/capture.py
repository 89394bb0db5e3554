"""The trainer's background threads for the live page and for `video_every`."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from outpace.planner.planned_run import PlannedRun
from outpace.run.budget import IntervalTimer
from outpace.run.folder import RunFolder
from outpace.viewer.live import LiveFrames, WatchedLoop
from outpace.viewer.mailbox import Mailbox
from outpace.viewer.values import ValueEstimator
from outpace_worker.capture.queue import CaptureRequests
from outpace_worker.errors import printable

if TYPE_CHECKING:
    from outpace.viewer.periodic_video import PeriodicVideo

_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS, _HEARTBEAT_SECONDS = 0.5, 0.1, 0.45
_MIN_HANG_SECONDS, _MAX_HANG_SECONDS = 4.0, 30.0  # In between, the run's own pauses decide.

log = logging.getLogger("outpace")


@contextlib.contextmanager
def capturing(
    folder: RunFolder, planned: PlannedRun, loop: WatchedLoop, is_a_restart: bool
) -> Iterator[None]:
    """Serve viewers and record videos until the block ends. A failure here is only a warning."""
    scheduler = _CaptureScheduler(folder, planned, loop)
    try:
        with _warn_on_error("The run cannot be watched"):
            scheduler.start(is_a_restart)
        yield
    finally:
        scheduler.stop()


class _CaptureScheduler:
    """One thread turns viewers into capture requests. With `video_every`, another encodes."""

    def __init__(self, folder: RunFolder, planned: PlannedRun, loop: WatchedLoop) -> None:
        self._folder, self._planned, self._loop = folder, planned, loop
        self._mailbox = Mailbox(folder.live)
        self._live = LiveFrames(self._mailbox, planned, loop, _LatestEstimator(planned, loop))
        self._steps, self._moved_at, self._longest_pause = -1, time.monotonic(), 0.0
        self._restarts = self._restarts_before_step = 0
        self._video: PeriodicVideo | None = None
        self._requests = CaptureRequests()
        self._heartbeat_at = 0.0
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, is_a_restart: bool) -> None:
        marker = self._mailbox.render_marker(0)
        has_render_crashed = is_a_restart and marker.exists() and marker.read_bytes() == b"\1"
        shutil.rmtree(self._folder.live, ignore_errors=True)  # A crash may have left files.
        self._folder.live.mkdir(exist_ok=True)
        if has_render_crashed:
            marker.write_bytes(b"\1")
            log.warning("render() crashed or hung the trainer, so it is no longer called.")
        self._mailbox.write_spec(self._planned.network.spec)
        if interval := self._planned.config.video_every:
            with _warn_on_error("No videos will be recorded"):
                self._start_videos(IntervalTimer(interval, self._loop.position()[0]))
        self._start_thread(self._serve_viewers)

    def stop(self) -> None:
        self._stop.set()
        try:
            for thread in self._threads:
                thread.join()
            self._live.close()
        finally:
            for _ in range(2):  # A last batch may arrive while the folder is being emptied.
                shutil.rmtree(self._folder.live, ignore_errors=True)

    def _start_videos(self, every: IntervalTimer) -> None:
        from outpace.viewer.periodic_video import PeriodicVideo  # Imports OpenCV and Pillow.

        spec, estimator = self._planned.network.spec, _LatestEstimator(self._planned, self._loop)
        video = PeriodicVideo(self._mailbox, self._folder.videos, spec, every, estimator)
        self._video = video
        self._start_thread(lambda: self._record_videos(video))

    def _start_thread(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="outpace-viewer", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve_viewers(self) -> None:
        with _warn_on_error("The run can no longer be watched"):
            while not self._stop.is_set():
                # The envs know the frame queue by its path, so they cannot follow a moved run.
                if self._folder.live != self._mailbox.folder:
                    log.warning(
                        "Until the run is resumed, it records no videos and shows no live frames."
                    )
                    break
                with contextlib.suppress(OSError):  # The run's own writer reports a full disk.
                    self._write_requests()
                    self._write_heartbeat()
                self._wait(is_busy=bool(self._requests.live_trajectories))
        with contextlib.suppress(OSError):
            self._mailbox.write_requests(CaptureRequests())

    def _record_videos(self, video: PeriodicVideo) -> None:
        loop = self._loop
        with _warn_on_error("No more videos will be recorded"):
            is_last_poll = False
            while not is_last_poll:
                is_last_poll = self._wait(is_busy=bool(video.episode_number))
                video.poll(loop.position()[0], is_stopping=lambda: loop.collector.halt)
            video.finish()
        video.episode_number = 0
        video.discard()

    def _wait(self, is_busy: bool) -> bool:
        """Sleep until the next poll. Return True as soon as the threads are told to stop."""
        return self._stop.wait(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)

    def _write_heartbeat(self) -> None:
        loop, now = self._loop, time.monotonic()
        if now - self._heartbeat_at < _HEARTBEAT_SECONDS:
            return
        self._heartbeat_at, (steps, seconds), pause = now, loop.position(), now - self._moved_at
        if steps != self._steps or not loop.is_waiting_for_envs:
            self._longest_pause = max(self._longest_pause, pause)
            self._steps, self._moved_at, pause = steps, now, 0.0
            self._restarts_before_step = self._restarts  # A newer one may have come after it.
        self._restarts = loop.collector.restarts
        is_unusual = pause > min(max(_MIN_HANG_SECONDS, 2 * self._longest_pause), _MAX_HANG_SECONDS)
        is_restarting = self._restarts > self._restarts_before_step
        self._mailbox.write_heartbeat(
            steps=steps,
            seconds=seconds,
            last_second=loop.budget.seconds,
            learning=loop.progress.learning.summary(),
            seconds_without_steps=pause if is_unusual or is_restarting else 0.0,
            is_restarting=is_restarting,
            extra_instance=self._live.extra_instance,
        )

    def _write_requests(self) -> None:
        episode_number = self._video.episode_number if self._video else 0
        requests = self._live.poll()._replace(episode_number=episode_number)
        if requests != self._requests:
            preserve_rng = self._planned.config.deterministic
            self._mailbox.write_requests(requests._replace(preserve_rng=preserve_rng))
            self._requests = requests


class _LatestEstimator:
    """Gives one thread a value estimator with the newest weights, built on first use."""

    def __init__(self, planned: PlannedRun, loop: WatchedLoop) -> None:
        network = self._network = planned.network
        self._loop = loop
        uses_torch = not network.can_compile
        self._must_limit_threads = uses_torch
        self._estimator: ValueEstimator | None = None
        # Building a PyTorch network briefly changes the global generator and the default dtype.
        # Where an env could notice that, build it now, before any env steps.
        torch = sys.modules.get("torch")
        has_custom_dtype = torch is not None and torch.get_default_dtype() != torch.float32
        if uses_torch and (planned.config.deterministic or has_custom_dtype):
            self._estimator = ValueEstimator(network, loop.snapshot())

    def __call__(self) -> ValueEstimator:
        if self._must_limit_threads:
            self._must_limit_threads = False
            sys.modules["torch"].get_num_threads()  # PyTorch's first call would undo the limit.
            threadpool_limits(1, "openmp")  # This applies to the calling thread only.
        if self._estimator is None:
            self._estimator = ValueEstimator(self._network, self._loop.snapshot())
        self._estimator.load(self._loop.snapshot())
        return self._estimator


@contextlib.contextmanager
def _warn_on_error(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s", printable(f"{consequence}: {type(error).__name__}: {error}"))
