"""A worker's job under the `central` plan: step its copies when told to.

They take turns on the main thread, unless they mostly wait. Then each lives on a thread of its
own, from being made to being closed, so that none stalls another.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from typing import Any

import numpy as np

from . import wire
from .errors import Fault
from .host import Recipe
from .launch import Launcher
from .link import Hangup, Link
from .spec import Spec
from .station import Order, station_for
from .waiting import AwakeClock


def serve(link: Link, recipe: Recipe, launcher: Launcher, order: Order) -> None:
    if order.threaded and len(order.streams) > 1:
        _serve_on_threads(link, recipe, launcher, order)
    station = station_for(link, launcher, order.streams, order)
    link.waiter.may_spin = order.may_spin
    link.send(wire.ALIVE, wire.FIRST_RESET)
    while True:
        kind, payload = link.next()
        if kind == wire.ALIVE:  # The trainer asks to hear when all that came before is done.
            link.send(kind, payload)
        else:
            station.handle(kind, payload)


class _Lane:
    """One copy's queue of work."""

    def __init__(self, link: Link, stream: int, order: Order) -> None:
        self.stream = stream
        self.work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_made = threading.Event()
        self.handled = 0
        self.is_busy = False
        self._link, self._order = link, order

    def launch_and_run(self, recipe: Recipe, spec: Spec) -> None:
        link = self._link
        with contextlib.suppress(Hangup), link.reporting_faults():
            launcher = recipe.launch(self.stream)
            with contextlib.closing(launcher), link.reporting_faults():
                spec.require_alike(launcher.spec, self.stream)
                try:
                    self.run(launcher)
                except SystemExit as leaving:  # It would end this thread alone, in silence.
                    os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        self.is_made.set()

    def run(self, launcher: Launcher) -> None:
        streams = range(self.stream, self.stream + 1)
        station = station_for(self._link, launcher, streams, self._order)
        self.is_made.set()
        for kind, payload in iter(self.work.get, None):
            if kind == wire.ALIVE:
                payload()
                continue
            self.is_busy = True
            station.handle(kind, payload)
            self.is_busy = False
            self.handled += 1
        self._link.hang_up()


def _serve_on_threads(link: Link, recipe: Recipe, launcher: Launcher, order: Order) -> None:
    lanes = [_Lane(link, stream, order) for stream in order.streams]
    threads = []
    try:
        for lane in lanes[1:]:  # One at a time: constructors are rarely safe side by side.
            args = recipe, launcher.spec
            threads.append(threading.Thread(target=lane.launch_and_run, args=args, daemon=True))
            threads[-1].start()
            lane.is_made.wait()
            link.send(wire.ALIVE)
        link.send(wire.ALIVE, wire.FIRST_RESET)
        threading.Thread(target=_dispatch, args=(link, lanes, order), daemon=True).start()
        with link.reporting_faults():
            lanes[0].run(launcher)
    finally:
        for lane in lanes:
            lane.work.put(None)
        launcher.close()  # First, in case another copy hangs.
        for thread in threads:
            thread.join()


def _dispatch(link: Link, lanes: list[_Lane], order: Order) -> None:
    """Pass work to the lanes, and time them: to the trainer, the others would hide a hung one."""
    clock, all_reset = AwakeClock(order.step_timeout), threading.Event()
    seen = [(0, 0.0)] * len(lanes)
    with contextlib.suppress(Hangup):
        while True:
            kind, payload = link.receive(clock.tick) or (None, b"")
            if kind == wire.STEP:
                for stream in np.frombuffer(payload, np.int64)[:, None]:
                    lanes[stream[0] - order.streams.start].work.put((kind, stream.tobytes()))
            elif kind is not None:
                work = (
                    _echo(link, payload, len(lanes), all_reset) if kind == wire.ALIVE else payload
                )
                for lane in lanes:
                    lane.work.put((kind, work))
            now = clock.read()
            limit = order.step_timeout * (1 if all_reset.is_set() else wire.FIRST_RESET_TIMEOUTS)
            for i, lane in enumerate(lanes):
                if not lane.is_busy or lane.handled != seen[i][0]:
                    seen[i] = lane.handled, now
                elif now - seen[i][1] > limit:
                    link.tell(wire.FAULT, Fault(Fault.HUNG, wire.overdue(limit), lane.stream))
                    link.hang_up()
    for lane in lanes:
        lane.work.put(None)


def _echo(link: Link, payload: bytes, lanes: int, done: threading.Event) -> Any:
    """What each lane calls on reaching an ALIVE message. The last to do so answers it."""
    to_come = list(range(lanes))

    def arrive() -> None:
        if to_come.pop() == 0:
            done.set()
            link.send(wire.ALIVE, payload)

    return arrive
