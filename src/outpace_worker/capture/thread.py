"""Follow a spool's orders from a thread of its own, and write the frames that they ask for.

Envs have an eye only while a take is under way. Otherwise a step pays for one test of None.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from outpace_worker.capture.clips import FRAMES_PER_BATCH, Clip, Pace, Take, WholeEpisode
from outpace_worker.capture.hook import CaptureHook
from outpace_worker.capture.queue import EPISODE, LIVE, CaptureRequests, FrameBatch, FrameQueue
from outpace_worker.capture.render import Renderer

if TYPE_CHECKING:
    from outpace_worker.envs.serial import SerialRunner
    from outpace_worker.envs.vector import VectorRunner

_IDLE_SECONDS, _BUSY_SECONDS = 0.5, 0.3
_cpu_seconds = getattr(time, "thread_time", time.perf_counter)  # Old Pythons lack it on macOS.


class CaptureThread:
    def __init__(
        self,
        envs: SerialRunner | VectorRunner,
        renderer: Renderer,
        frame_queue: FrameQueue,
        first_trajectory: int,
        ticks_a_second: float | None,
    ) -> None:
        self._envs, self._renderer, self._frame_queue, self._first = (
            envs,
            renderer,
            frame_queue,
            first_trajectory,
        )
        self._trajectories = range(len(envs.slots.status))
        self._fps = ticks_a_second and ticks_a_second / envs.spec.action_repeat
        self._paces: dict[int, Pace] = {}
        self._episode = 0
        self._woken, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="outpace-filming", daemon=True)
        orders = frame_queue.orders()
        if orders.every_step_of:  # No step may be lost, so the stepping thread does the writing.
            self._capture_hook = envs.capture_hook = CaptureHook(envs, renderer, self._write_all)
            filmed = self._trajectories[: orders.every_step_of]
            self._capture_hook.takes = tuple(
                Take(trajectory, Pace(self._fps)) for trajectory in filmed
            )
            self._capture_hook.keeps_generators = orders.keeps_generators
        else:
            self._capture_hook = CaptureHook(envs, renderer, self._woken.set)
            self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(_IDLE_SECONDS)
        self._renderer.close()

    def _work(self) -> None:
        orders = CaptureRequests()
        while not self._is_closed:
            self._woken.wait(
                _BUSY_SECONDS if orders.live or self._capture_hook.takes else _IDLE_SECONDS
            )
            self._woken.clear()
            going_on = []
            for take in self._capture_hook.takes:
                began, is_over = _cpu_seconds(), take.is_over
                with contextlib.suppress(OSError):  # A full disk only costs the frames.
                    self._write(take, is_over)
                if take.purpose == LIVE:
                    take.pace.charge(_cpu_seconds() - began)
                going_on += [] if is_over else [take]
            orders = self._frame_queue.orders()
            self._capture_hook.keeps_generators = orders.keeps_generators
            self._capture_hook.takes = (
                *self._clips(going_on, orders),
                *self._episodes(going_on, orders),
            )
            self._envs.capture_hook = self._capture_hook if self._capture_hook.takes else None

    def _clips(self, takes: list[Take], orders: CaptureRequests) -> list[Take]:
        clips = {take.trajectory: take for take in takes if take.purpose == LIVE}
        watched = [at - self._first for at in orders.live if at - self._first in self._trajectories]
        for trajectory in watched:
            pace = self._paces.setdefault(trajectory, Pace(self._fps))
            pace.orders = orders
            if trajectory not in clips and pace.is_due:
                clips[trajectory] = Clip(trajectory, pace)
        return [clips[trajectory] for trajectory in watched if trajectory in clips]

    def _episodes(self, takes: list[Take], orders: CaptureRequests) -> list[Take]:
        is_new, self._episode = orders.episode != self._episode, orders.episode
        if self._first or not orders.episode:
            return []
        if is_new:
            return [WholeEpisode(0, Pace(self._fps))]
        return [take for take in takes if take.purpose == EPISODE]

    def _write_all(self) -> None:
        for take in self._capture_hook.takes:
            self._write(take, False)

    def _write(self, take: Take, is_over: bool) -> None:
        pace, left = take.pace, len(take.frames)
        if left:
            pace.settle_fps()
        while left or is_over:
            frames = [take.frames.popleft() for _ in range(min(left, FRAMES_PER_BATCH))]
            left -= len(frames)
            frame_batch = FrameBatch(
                take.purpose, self._first + take.trajectory, take.number, pace.own_fps, pace.fps,
                pace.is_real_time, pace.cost, self._renderer.why_not, is_over and not left, frames,
            )  # fmt: skip
            self._frame_queue.write(frame_batch)
            if not left:
                break
