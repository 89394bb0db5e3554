"""Follow a spool's orders from a thread of its own, and write the frames that they ask for.

Envs have an eye only while a take is under way. Otherwise a step pays for one test of None.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from .eye import Eye
from .scenery import Scenery
from .spool import EPISODE, LIVE, Orders, Reel, Spool
from .takes import FRAMES_IN_A_REEL, Clip, Pace, Take, WholeEpisode

if TYPE_CHECKING:
    from ..copies import Copies
    from ..vector import VectorCopies

_IDLE_SECONDS, _BUSY_SECONDS = 0.5, 0.3
_cpu_seconds = getattr(time, "thread_time", time.perf_counter)  # Old Pythons lack it on macOS.


class Camera:
    def __init__(
        self,
        envs: Copies | VectorCopies,
        scenery: Scenery,
        spool: Spool,
        first_stream: int,
        ticks_a_second: float | None,
    ) -> None:
        self._envs, self._scenery, self._spool, self._first = envs, scenery, spool, first_stream
        self._streams = range(len(envs.slots.status))
        self._fps = ticks_a_second and ticks_a_second / envs.spec.action_repeat
        self._paces: dict[int, Pace] = {}
        self._episode = 0
        self._woken, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="outpace-filming", daemon=True)
        orders = spool.orders()
        if orders.every_step_of:  # No step may be lost, so the stepping thread does the writing.
            self._eye = envs.eye = Eye(envs, scenery, self._write_all)
            filmed = self._streams[: orders.every_step_of]
            self._eye.takes = tuple(Take(stream, Pace(self._fps)) for stream in filmed)
            self._eye.keeps_generators = orders.keeps_generators
        else:
            self._eye = Eye(envs, scenery, self._woken.set)
            self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(_IDLE_SECONDS)
        self._scenery.close()

    def _work(self) -> None:
        orders = Orders()
        while not self._is_closed:
            self._woken.wait(_BUSY_SECONDS if orders.live or self._eye.takes else _IDLE_SECONDS)
            self._woken.clear()
            going_on = []
            for take in self._eye.takes:
                began, is_over = _cpu_seconds(), take.is_over
                with contextlib.suppress(OSError):  # A full disk only costs the frames.
                    self._write(take, is_over)
                if take.purpose == LIVE:
                    take.pace.charge(_cpu_seconds() - began)
                going_on += [] if is_over else [take]
            orders = self._spool.orders()
            self._eye.keeps_generators = orders.keeps_generators
            self._eye.takes = (*self._clips(going_on, orders), *self._episodes(going_on, orders))
            self._envs.eye = self._eye if self._eye.takes else None

    def _clips(self, takes: list[Take], orders: Orders) -> list[Take]:
        clips = {take.stream: take for take in takes if take.purpose == LIVE}
        watched = [at - self._first for at in orders.live if at - self._first in self._streams]
        for stream in watched:
            pace = self._paces.setdefault(stream, Pace(self._fps))
            pace.orders = orders
            if stream not in clips and pace.is_due:
                clips[stream] = Clip(stream, pace)
        return [clips[stream] for stream in watched if stream in clips]

    def _episodes(self, takes: list[Take], orders: Orders) -> list[Take]:
        is_new, self._episode = orders.episode != self._episode, orders.episode
        if self._first or not orders.episode:
            return []
        if is_new:
            return [WholeEpisode(0, Pace(self._fps))]
        return [take for take in takes if take.purpose == EPISODE]

    def _write_all(self) -> None:
        for take in self._eye.takes:
            self._write(take, False)

    def _write(self, take: Take, is_over: bool) -> None:
        pace, left = take.pace, len(take.frames)
        if left:
            pace.settle_fps()
        while left or is_over:
            frames = [take.frames.popleft() for _ in range(min(left, FRAMES_IN_A_REEL))]
            left -= len(frames)
            reel = Reel(
                take.purpose, self._first + take.stream, take.number, pace.own_fps, pace.fps,
                pace.is_real_time, pace.cost, self._scenery.why_not, is_over and not left, frames,
            )  # fmt: skip
            self._spool.write(reel)
            if not left:
                break
