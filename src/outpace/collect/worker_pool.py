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

from outpace.collect.agent_status import AgentStatus
from outpace.collect.env_workers import GONE, EnvWorkers, Worker
from outpace.utils.jit import Array
from outpace_worker.envs.slots import ENDED, FRESH, PARKED, READY, STATUS_BITS, shared_layout
from outpace_worker.ipc import protocol
from outpace_worker.ipc.step_server import WorkerConfig

_STATUS_MASK = (1 << STATUS_BITS) - 1
_NONE = np.zeros(0, np.int64)


class WorkerPool:
    """In lock-step, `recv` gives every stream or none, in order, however they are shared out.

    A scene's agents move together, so toward its worker a scene counts as one stream.
    """

    def __init__(
        self,
        crew: EnvWorkers,
        *,
        lock_step: bool,
        threaded: bool = False,
        may_spin: bool = False,
        recycle_episodes: int | None = None,
        frame_queue: str | None = None,
        total_instances: int | None = None,
    ) -> None:
        count = crew.workers[-1].instances.stop
        self.spec = crew.spec
        layout = shared_layout(crew.spec, count * crew.spec.agents)
        self._seats = AgentStatus(count, crew.spec.agents) if crew.spec.is_multi_agent else None
        self.slots, self._actions = crew.site.memory.lay_out(layout)
        self.reset_seconds = 0.0
        self._crew = crew
        self._is_vector = crew.ticks_together
        self._lock_step = lock_step or self._is_vector
        self._worker_of = [worker for worker in crew.workers for _ in worker.instances]
        self._reported: dict[int, int] = {}  # Statuses that the collector has yet to take.
        self._is_new = [True] * count  # No action may be sent until its copy has reported.
        self._ended_at: dict[int, float] = {}  # Of the streams that are resetting.
        self._infos: dict[int, dict[str, float]] = {}  # Each comes just before its ending.
        self._parked: set[int] = set()
        order = WorkerConfig(
            range(0), count, crew.site.memory.handle, threaded, lock_step, may_spin,
            crew.step_timeout, recycle_episodes, frame_queue, total_instances or count,
        )  # fmt: skip

        def job(worker: Worker) -> bytes:
            own = order._replace(trajectories=worker.instances)
            return protocol.pack_portably(("outpace_worker.ipc.step_job", own))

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
        for trajectory in (np.unique(ids // self.spec.agents) if self._seats else ids).tolist():
            # A call or a long rollout may have seen its copy replaced since it reported.
            if not (self._is_new[trajectory] or trajectory in self._reported):
                shares[self._worker_of[trajectory]].append(trajectory)
        if self._is_vector and not (self._is_new[0] or self._reported):
            worker = self._worker_of[0]
            if not worker.owed:  # It ticks even when no stream has a new action.
                self._crew.send(worker, protocol.STEP, shares[worker].tobytes())
                worker.owed = 1
            return
        for worker, trajectories in shares.items():
            self._crew.send(worker, protocol.STEP, trajectories.tobytes())
            worker.owed += len(trajectories)

    def recv(self, at_least: int, deadline: float, at_most: float = math.inf) -> Array:
        crew, reported = self._crew, self._reported
        crew.poll(0.0 if self._has_enough(at_least) else deadline)
        if not self._has_enough(at_least):
            return _NONE
        ids = sorted(reported) if self._lock_step else list(reported)
        if len(ids) > at_most and not self._lock_step:
            ids = ids[: int(at_most)]
        if self._seats:
            fresh, status = (
                (bool(reported.pop(instance) & FRESH) for instance in ids),
                self.slots.status,
            )
            trajectories = np.concatenate(
                [_NONE, *map(self._seats.take, ids, fresh, repeat(status))]
            )
            for trajectory in trajectories[status[trajectories] & ENDED != 0].tolist():
                self.slots.final_info[trajectory] = self._infos.pop(trajectory, {})
            return trajectories
        statuses: Any = self.slots.status.data
        for trajectory in ids:
            statuses[trajectory] = reported.pop(trajectory)
        return np.array(ids, np.int64)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._crew.call(name, *args, **kwargs)

    def _has_enough(self, at_least: int) -> bool:
        if self._lock_step:
            return not (any(self._is_new) or any(worker.owed for worker in self._crew.workers))
        return len(self._reported) >= at_least

    def _hear(self, worker: Worker, kind: int, payload: bytes) -> None:
        if kind == protocol.INFO:
            trajectory, info = json.loads(payload)
            self._infos[trajectory] = info
        elif kind == protocol.SEATS and self._seats:
            if self._seats.hear(payload):
                worker.streak.note_ending(worker.steps)
        elif kind == GONE:
            for trajectory in worker.instances:
                self._is_new[trajectory] = True
                self._ended_at.pop(trajectory, None)
                if self._seats:
                    self._seats.lose(trajectory)
                else:
                    self._infos.pop(trajectory, None)
                self._parked.discard(trajectory)
                # The new copy will overwrite an observation yet to be taken, but not an ending.
                if ending := self._reported.pop(trajectory, 0) & ENDED:
                    self._reported[trajectory] = ending
        elif kind == protocol.REPORT:
            for code in memoryview(payload).cast("q"):
                self._hear_of(worker, code >> STATUS_BITS, code & _STATUS_MASK)
            if self._is_vector:
                worker.owed = 0
            if self._parked and self._parked.issuperset(worker.instances):
                self._crew.recycle(worker)

    def _hear_of(self, worker: Worker, trajectory: int, status: int) -> None:
        earlier = self._reported.get(trajectory, 0)
        if self._is_new[trajectory]:
            self._is_new[trajectory] = False
            self._reported[trajectory] = status | (earlier or FRESH)
            return
        self._reported[trajectory] = status | earlier
        if status & ENDED:
            self.slots.final_info[trajectory] = self._infos.pop(trajectory, {})
        if (ended_at := self._ended_at.pop(trajectory, None)) is not None:
            self.reset_seconds += (perf_counter() - ended_at) / len(self._is_new)
        else:
            worker.steps += 1
        if status & PARKED:
            self._parked.add(trajectory)
        if status & READY and (status & ENDED or ended_at is not None):
            worker.streak.note_ending(worker.steps)
        if status & (READY | PARKED):
            worker.owed -= 1
        elif not self._is_vector:
            self._ended_at[trajectory] = perf_counter()
