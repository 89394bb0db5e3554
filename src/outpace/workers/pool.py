"""The pool of the `central` plan: envs step in workers, and report through shared memory."""

from __future__ import annotations

import json
import math
from array import array
from collections import defaultdict
from itertools import repeat
from time import perf_counter
from typing import Any

import numpy as np

from outpace.jit import Array
from outpace.workers.crew import GONE, Crew, Worker
from outpace.workers.seats import Seats
from outpace_worker import wire
from outpace_worker.slots import ENDED, FRESH, PARKED, READY, STATUS_BITS, shared_layout
from outpace_worker.station import Order

_STATUS_MASK = (1 << STATUS_BITS) - 1
_NONE = np.zeros(0, np.int64)


class WorkerPool:
    """In lock-step, `recv` gives every stream or none, in order, however they are shared out.

    A scene's agents move together, so toward its worker a scene counts as one stream.
    """

    def __init__(
        self,
        crew: Crew,
        *,
        lock_step: bool,
        threaded: bool = False,
        may_spin: bool = False,
        recycle_episodes: int | None = None,
        spool: str | None = None,
        all_copies: int | None = None,
    ) -> None:
        count = crew.workers[-1].copies.stop
        self.spec = crew.spec
        layout = shared_layout(crew.spec, count * crew.spec.agents)
        self._seats = Seats(count, crew.spec.agents) if crew.spec.is_scene else None
        self.slots, self._actions = crew.site.memory.lay_out(layout)
        self.reset_seconds = 0.0
        self._crew = crew
        self._is_vector = crew.ticks_together
        self._lock_step = lock_step or self._is_vector
        self._worker_of = [worker for worker in crew.workers for _ in worker.copies]
        self._reported: dict[int, int] = {}  # Statuses that the collector has yet to take.
        self._is_new = [True] * count  # No action may be sent until its copy has reported.
        self._ended_at: dict[int, float] = {}  # Of the streams that are resetting.
        self._infos: dict[int, dict[str, float]] = {}  # Each comes just before its ending.
        self._parked: set[int] = set()
        order = Order(
            range(0), count, crew.site.memory.handle, threaded, lock_step, may_spin,
            crew.step_timeout, recycle_episodes, spool, all_copies or count,
        )  # fmt: skip

        def job(worker: Worker) -> bytes:
            own = order._replace(streams=worker.copies)
            return wire.pack_portably(("outpace_worker.stepping", own))

        crew.site.waiter.may_spin = may_spin
        crew.employ(job, self._hear)

    @property
    def restarts(self) -> int:
        return self._crew.restarts

    def reset(self, seed: int) -> Array:
        while any(worker.owed for worker in self._crew.workers):
            self._crew.poll(math.inf)
        self._reported.clear()
        self._parked.clear()
        if self._seats:
            self._seats.clear()
        self._is_new = [True] * len(self._is_new)
        self._crew.reset(seed)
        while not len(ids := self.recv(1, math.inf)):
            pass
        return ids

    def send(self, ids: Array, actions: Array) -> None:
        self._actions[ids] = actions
        shares: dict[Worker, array[int]] = defaultdict(lambda: array("q"))
        for stream in (np.unique(ids // self.spec.agents) if self._seats else ids).tolist():
            # A call or a long rollout may have seen its copy replaced since it reported.
            if not (self._is_new[stream] or stream in self._reported):
                shares[self._worker_of[stream]].append(stream)
        if self._is_vector and not (self._is_new[0] or self._reported):
            worker = self._worker_of[0]
            if not worker.owed:  # It ticks even when no stream has a new action.
                self._crew.send(worker, wire.STEP, shares[worker].tobytes())
                worker.owed = 1
            return
        for worker, streams in shares.items():
            self._crew.send(worker, wire.STEP, streams.tobytes())
            worker.owed += len(streams)

    def recv(self, at_least: int, deadline: float, at_most: float = math.inf) -> Array:
        crew, reported = self._crew, self._reported
        crew.poll(0.0 if self._has_enough(at_least) else deadline)
        if not self._has_enough(at_least):
            return _NONE
        ids = sorted(reported) if self._lock_step else list(reported)
        if len(ids) > at_most and not self._lock_step:
            ids = ids[: int(at_most)]
        if self._seats:
            fresh, status = (bool(reported.pop(copy) & FRESH) for copy in ids), self.slots.status
            streams = np.concatenate([_NONE, *map(self._seats.take, ids, fresh, repeat(status))])
            for stream in streams[status[streams] & ENDED != 0].tolist():
                self.slots.final_info[stream] = self._infos.pop(stream, {})
            return streams
        statuses: Any = self.slots.status.data
        for stream in ids:
            statuses[stream] = reported.pop(stream)
        return np.array(ids, np.int64)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._crew.call(name, *args, **kwargs)

    def _has_enough(self, at_least: int) -> bool:
        if self._lock_step:
            return not (any(self._is_new) or any(worker.owed for worker in self._crew.workers))
        return len(self._reported) >= at_least

    def _hear(self, worker: Worker, kind: int, payload: bytes) -> None:
        if kind == wire.INFO:
            stream, info = json.loads(payload)
            self._infos[stream] = info
        elif kind == wire.SEATS and self._seats:
            if self._seats.hear(payload):
                worker.streak.note_ending(worker.steps)
        elif kind == GONE:
            for stream in worker.copies:
                self._is_new[stream] = True
                self._ended_at.pop(stream, None)
                if self._seats:
                    self._seats.lose(stream)
                else:
                    self._infos.pop(stream, None)
                self._parked.discard(stream)
                # The new copy will overwrite an observation yet to be taken, but not an ending.
                if ending := self._reported.pop(stream, 0) & ENDED:
                    self._reported[stream] = ending
        elif kind == wire.REPORT:
            for code in memoryview(payload).cast("q"):
                self._hear_of(worker, code >> STATUS_BITS, code & _STATUS_MASK)
            if self._is_vector:
                worker.owed = 0
            if self._parked and self._parked.issuperset(worker.copies):
                self._crew.recycle(worker)

    def _hear_of(self, worker: Worker, stream: int, status: int) -> None:
        earlier = self._reported.get(stream, 0)
        if self._is_new[stream]:
            self._is_new[stream] = False
            self._reported[stream] = status | (earlier or FRESH)
            return
        self._reported[stream] = status | earlier
        if status & ENDED:
            self.slots.final_info[stream] = self._infos.pop(stream, {})
        if (ended_at := self._ended_at.pop(stream, None)) is not None:
            self.reset_seconds += (perf_counter() - ended_at) / len(self._is_new)
        else:
            worker.steps += 1
        if status & PARKED:
            self._parked.add(stream)
        if status & READY and (status & ENDED or ended_at is not None):
            worker.streak.note_ending(worker.steps)
        if status & (READY | PARKED):
            worker.owed -= 1
        elif not self._is_vector:
            self._ended_at[stream] = perf_counter()
