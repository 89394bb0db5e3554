"""A background thread that reads capture requests, starts clips, and writes their frames.

The env runner has a capture hook only during a clip. Otherwise a step costs one test for None.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from outpace_worker.capture.clips import FRAMES_PER_BATCH, Clip, EpisodeClip, LiveClip, RateLimiter
from outpace_worker.capture.hook import CaptureHook
from outpace_worker.capture.queue import EPISODE, LIVE, CaptureRequests, FrameBatch, FrameQueue
from outpace_worker.capture.render import Renderer

if TYPE_CHECKING:
    from outpace_worker.envs.serial import SerialRunner
    from outpace_worker.envs.vector import VectorRunner

_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.5, 0.3
_cpu_seconds = getattr(time, "thread_time", time.perf_counter)  # Old Pythons lack it on macOS.


class CaptureThread:
    def __init__(
        self,
        envs: SerialRunner | VectorRunner,
        renderer: Renderer,
        frame_queue: FrameQueue,
        first_trajectory: int,
        render_fps: float | None,
    ) -> None:
        self._envs, self._renderer, self._queue = envs, renderer, frame_queue
        self._first_trajectory = first_trajectory  # Requests and batches use the run's numbering.
        self._trajectories = range(len(envs.slots.status))
        self._fps = render_fps / envs.spec.action_repeat if render_fps else None
        self._limiters: dict[int, RateLimiter] = {}
        self._episode_number = 0
        self._wake, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="outpace-capture", daemon=True)
        requests = frame_queue.read_requests()
        if requests.every_step_trajectories:
            # An evaluation reads each frame as soon as its step returns, so the stepping thread
            # does the writing.
            self._hook = envs.capture_hook = CaptureHook(envs, renderer, self._write_all)
            captured = self._trajectories[: requests.every_step_trajectories]
            self._hook.clips = tuple(Clip(each, RateLimiter(self._fps)) for each in captured)
            self._hook.preserve_rng = requests.preserve_rng
        else:
            self._hook = CaptureHook(envs, renderer, self._wake.set)
            self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_IDLE_POLL_SECONDS)
        self._renderer.close()

    def _run(self) -> None:
        hook, requests = self._hook, CaptureRequests()
        while not self._is_closed:
            is_busy = requests.live_trajectories or hook.clips
            self._wake.wait(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)
            self._wake.clear()
            unfinished = self._write_clips()
            requests = self._queue.read_requests()
            hook.preserve_rng = requests.preserve_rng
            hook.clips = (
                *self._live_clips(unfinished, requests),
                *self._episode_clips(unfinished, requests),
            )
            self._envs.capture_hook = hook if hook.clips else None

    def _write_clips(self) -> list[Clip]:
        """Write the new frames of every clip, and return the clips that are not over."""
        unfinished = []
        for clip in self._hook.clips:
            start = _cpu_seconds()
            is_over = clip.is_over  # Read it once, since the stepping thread may change it.
            with contextlib.suppress(OSError):  # A full disk loses only these frames.
                self._write(clip, is_over)
            if clip.purpose == LIVE:
                clip.limiter.add_cost(_cpu_seconds() - start)
            if not is_over:
                unfinished.append(clip)
        return unfinished

    def _live_clips(self, unfinished: list[Clip], requests: CaptureRequests) -> list[Clip]:
        ongoing = {clip.trajectory: clip for clip in unfinished if clip.purpose == LIVE}
        clips = []
        for requested in requests.live_trajectories:
            trajectory = requested - self._first_trajectory
            if trajectory not in self._trajectories:
                continue
            limiter = self._limiters.setdefault(trajectory, RateLimiter(self._fps))
            limiter.requests = requests
            if trajectory in ongoing:
                clips.append(ongoing[trajectory])
            elif limiter.can_start_clip():
                clips.append(LiveClip(trajectory, limiter))
        return clips

    def _episode_clips(self, unfinished: list[Clip], requests: CaptureRequests) -> list[Clip]:
        is_new_request = requests.episode_number != self._episode_number
        self._episode_number = requests.episode_number
        if self._first_trajectory != 0 or not requests.episode_number:
            return []
        if is_new_request:
            return [EpisodeClip(0, RateLimiter(self._fps))]
        return [clip for clip in unfinished if clip.purpose == EPISODE]

    def _write_all(self) -> None:
        for clip in self._hook.clips:
            self._write(clip, is_over=False)

    def _write(self, clip: Clip, is_over: bool) -> None:
        """Write the clip's new frames in batches. A finished clip always gets a last batch."""
        limiter, remaining = clip.limiter, len(clip.frames)
        if remaining:
            limiter.update_fps()
        while remaining or is_over:
            frames = [clip.frames.popleft() for _ in range(min(remaining, FRAMES_PER_BATCH))]
            remaining -= len(frames)
            batch = FrameBatch(
                purpose=clip.purpose,
                trajectory=self._first_trajectory + clip.trajectory,
                clip_id=clip.id,
                env_fps=limiter.env_fps,
                playback_fps=limiter.playback_fps,
                is_real_time=limiter.is_real_time,
                frame_seconds=limiter.frame_seconds,
                render_problem=self._renderer.render_problem,
                is_last=is_over and not remaining,
                frames=frames,
            )
            self._queue.write_batch(batch)
            if not remaining:
                break
