"""The copies that one thread of a worker steps, and what it tells the trainer of them."""

from __future__ import annotations

import json
import pickle
from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from . import wire
from .actions import idle_action
from .copies import Copies
from .delay import undelayed
from .host import answer_calls, numbered_from
from .launch import Launcher
from .link import Link
from .memory import Handle, mapped
from .seating import Scenes
from .seeds import copy_seed
from .slots import ENDED, PARKED, READY, STATUS_BITS, shared_layout

_QUICK_STEP = 200e-6  # Quicker steps are reported together, since a message would cost as much.


class Order(NamedTuple):
    streams: range
    all_streams: int
    memory: Handle
    threaded: bool
    lock_step: bool
    may_spin: bool
    step_timeout: float
    recycle_episodes: int | None
    spool: str | None
    all_copies: int  # With those of other machines.


class Station:
    def __init__(self, link: Link, launcher: Launcher, streams: range, order: Order) -> None:
        spec = launcher.spec
        slots, actions = mapped(order.memory, shared_layout(spec, order.all_streams * spec.agents))
        self._link = link
        self._first = streams.start
        own = range(streams.start * spec.agents, streams.stop * spec.agents)
        self._slots = slots.part(own)
        self._actions = actions[own.start : own.stop]
        self._envs = launcher.start(
            len(streams),
            try_native=False,
            slots=self._slots,
            show_life=lambda: link.send(wire.ALIVE),
            among=order.all_copies,
            spool=order.spool,
        )
        self._is_quick = False
        inner = undelayed(self._envs)
        self._copies = inner if isinstance(inner, Copies) else None  # None for a vector env.
        self._ticks_ahead = bool(self._copies and spec.action_delay)
        self._resizer = None  # A thread that shrinks one tick's images during the next.
        if self._copies:
            self._copies.autoreset = False  # So that an ending is told before a slow reset.
            self._copies.retire_after(order.recycle_episodes)
            if order.lock_step:
                self._copies.separate_global_generators()
        if self._ticks_ahead and any(field.resize for field in spec.images):
            self._resizer = ThreadPoolExecutor(1, "outpace-sensors")

    def handle(self, kind: int, payload: bytes) -> None:
        if kind == wire.CALL:
            answer_calls(self._link, self._envs, self._first, payload)
            return
        with numbered_from(self._first):
            if kind == wire.STEP:
                self._step(np.frombuffer(payload, np.int64) - self._first)
            elif kind == wire.RESET:
                self._reset(*pickle.loads(payload))
            elif kind == wire.RETIRE and self._copies:
                self._copies.retire_after(1)

    def _reset(self, seed: int, is_rehearsal: bool) -> None:
        """A rehearsal is the reset before replayed calls, which may need a world to act on."""
        if self._copies is None:
            reported = self._envs.reset(seed)
            if not is_rehearsal:
                self._report(reported.tolist())
            return
        for stream in range(len(self._copies.copies)):
            self._begin(stream, copy_seed(seed, self._first + stream), is_rehearsal)

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        if self._copies is None:
            self._record(ids, self._actions[ids])
            return
        if self._ticks_ahead:
            for stream in ids.tolist():
                self._record_and_tick(self._copies, stream)
        else:
            began = perf_counter()
            for group in [ids] if self._is_quick else ids[:, None]:
                self._record(group, self._actions[group])
            self._is_quick = perf_counter() - began < _QUICK_STEP * len(ids)
        for stream, status in zip(ids.tolist(), self._slots.status[ids].tolist()):
            if status & ENDED and not status & PARKED:
                self._begin(stream, None)

    def _record_and_tick(self, copies: Copies, stream: int) -> None:
        """The tick before has been made already. Hand it over, and start the next at once."""
        ids = np.array([stream], np.int64)
        rows = self._actions[ids]
        goes_on = not copies.has_ended_ahead(stream)
        if self._resizer and goes_on:
            recording = self._resizer.submit(self._record, ids, rows)
            copies.tick_ahead(stream, rows[0])
            recording.result()
        else:
            self._record(ids, rows)
            if goes_on:
                copies.tick_ahead(stream, rows[0])

    def _record(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        self._report(self._envs.step(ids, rows).tolist())

    def _begin(self, stream: int, seed: int | None, is_rehearsal: bool = False) -> None:
        assert self._copies is not None
        self._envs.begin(stream, seed)
        if is_rehearsal:
            self._link.send(wire.ALIVE)
            return
        self._report([stream])
        if self._ticks_ahead:
            self._copies.tick_ahead(stream, idle_action(self._envs.spec))

    def _report(self, ids: list[int]) -> None:
        statuses, codes = self._slots.status.data, array("q")
        for stream in ids:
            status, number = statuses[stream], self._first + stream
            if status & ENDED:
                self._send_info(stream, number)
            codes.append(number << STATUS_BITS | status)
        self._link.send(wire.REPORT, codes.tobytes())

    def _send_info(self, stream: int, number: int) -> None:
        if self._slots.final_info[stream]:
            self._link.send(
                wire.INFO, json.dumps([number, self._slots.final_info[stream]]).encode()
            )


class SceneStation(Station):
    """Its messages number copies as any station's do, and one more says what their agents did."""

    def __init__(self, link: Link, launcher: Launcher, streams: range, order: Order) -> None:
        super().__init__(link, launcher, streams, order)
        self._scenes = cast(Scenes, self._copies)
        self._scenes.autoreset, self._ticks_ahead = True, False

    def _step(self, ids: np.ndarray[Any, Any]) -> None:
        for copy in ids.tolist():
            streams = self._scenes.streams_of(copy)
            ready = streams.start + np.flatnonzero(self._slots.status[streams] & READY)
            self._envs.step(ready, self._actions[ready])
            self._report([copy])

    def _report(self, ids: list[int]) -> None:
        (copy,) = ids
        streams, number = self._scenes.streams_of(copy), self._first + copy
        statuses = self._slots.status[streams]
        for seat in np.flatnonzero(statuses & ENDED).tolist():
            self._send_info(streams.start + seat, number * len(statuses) + seat)
        self._link.send(wire.SEATS, number.to_bytes(8, "little") + statuses.tobytes())
        status = PARKED if self._scenes.is_parked(copy) else READY
        self._link.send(wire.REPORT, array("q", [number << STATUS_BITS | status]).tobytes())


def station_for(link: Link, launcher: Launcher, streams: range, order: Order) -> Station:
    return (SceneStation if launcher.spec.is_scene else Station)(link, launcher, streams, order)
