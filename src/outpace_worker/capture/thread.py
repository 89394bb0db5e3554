"""A background thread that reads capture requests, starts clips, and writes their frames.

The env runner has a capture hook only during a clip. Otherwise a step costs one test for None.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

from outpace_worker.capture.clips import FRAMES_PER_BATCH, Clip, EpisodeClip, LiveClip
from outpace_worker.capture.hook import CaptureHook
from outpace_worker.capture.queue import EPISODE, LIVE, CaptureRequests, FrameBatch, FrameQueue
from outpace_worker.capture.render import Renderer

if TYPE_CHECKING:
    from outpace_worker.envs.serial import SerialRunner
    from outpace_worker.envs.vector import VectorRunner

_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.5, 0.1
_DEFAULT_FPS = 30.0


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
        self._fps = render_fps / envs.spec.action_repeat if render_fps else _DEFAULT_FPS
        self._episode_number = 0
        self._wake, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="outpace-capture", daemon=True)
        requests = frame_queue.read_requests()
        if requests.every_step_trajectories:
            # An evaluation reads each frame as soon as its step returns, so the stepping thread
            # does the writing.
            self._hook = envs.capture_hook = CaptureHook(envs, renderer, self._write_all)
            captured = self._trajectories[: requests.every_step_trajectories]
            self._hook.clips = tuple(map(Clip, captured))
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
        hook = self._hook
        while not self._is_closed:
            self._wake.wait(_BUSY_POLL_SECONDS if hook.clips else _IDLE_POLL_SECONDS)
            self._wake.clear()
            unfinished = self._write_clips()
            requests = self._queue.read_requests()
            hook.preserve_rng = requests.preserve_rng
            live = self._live_clips(unfinished, requests)
            hook.clips = (*live, *self._episode_clips(unfinished, requests))
            hook.step_seconds = 1 / self._fps if live and requests.is_real_time else 0.0
            self._envs.capture_hook = hook if hook.clips else None

    def _write_clips(self) -> list[Clip]:
        """Write the new frames of every clip, and return the clips that are not over."""
        unfinished = []
        for clip in self._hook.clips:
            is_over = clip.is_over  # Read it once, since the stepping thread may change it.
            with contextlib.suppress(OSError):  # A full disk loses only these frames.
                self._write(clip, is_over)
            if not is_over:
                unfinished.append(clip)
        return unfinished

    def _live_clips(self, unfinished: list[Clip], requests: CaptureRequests) -> list[Clip]:
        ongoing = {clip.trajectory: clip for clip in unfinished if clip.purpose == LIVE}
        wanted = (each - self._first_trajectory for each in requests.live_trajectories)
        own = [each for each in wanted if each in self._trajectories]
        return [ongoing.get(each) or LiveClip(each, requests.time_share) for each in own]

    def _episode_clips(self, unfinished: list[Clip], requests: CaptureRequests) -> list[Clip]:
        is_new_request = requests.episode_number != self._episode_number
        self._episode_number = requests.episode_number
        if self._first_trajectory != 0 or not requests.episode_number:
            return []
        if is_new_request:
            return [EpisodeClip(0)]
        return [clip for clip in unfinished if clip.purpose == EPISODE]

    def _write_all(self) -> None:
        for clip in self._hook.clips:
            self._write(clip, is_over=False)

    def _write(self, clip: Clip, is_over: bool) -> None:
        """Write the clip's new frames in batches. A finished clip always gets a last batch."""
        remaining = len(clip.frames)
        while remaining or is_over:
            frames = [clip.frames.popleft() for _ in range(min(remaining, FRAMES_PER_BATCH))]
            remaining -= len(frames)
            batch = FrameBatch(
                purpose=clip.purpose,
                trajectory=self._first_trajectory + clip.trajectory,
                clip_id=clip.id,
                env_fps=self._fps,
                render_problem=self._renderer.render_problem,
                is_last=is_over and not remaining,
                frames=frames,
            )
            self._queue.write_batch(batch)
            if not remaining:
                break
