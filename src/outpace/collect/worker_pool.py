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
from outpace.collect.env_workers import STOPPED, EnvWorker, EnvWorkers
from outpace.processes.group import WorkerGroup
from outpace.utils.jit import Array
from outpace_worker.envs.slots import ENDED, PARKED, READY, STATUS_BITS, STEP_DROPPED, shared_layout
from outpace_worker.ipc import protocol
from outpace_worker.ipc.step_server import WorkerConfig

_STATUS_MASK = (1 << STATUS_BITS) - 1
_NONE = np.zeros(0, np.int64)


class WorkerPool:
    """In lock-step, `recv` returns every trajectory or none, sorted, for any number of workers.

    A multi-agent env's agents move together, so in messages the whole env is one trajectory.
    """

    def __init__(
        self,
        workers: EnvWorkers[WorkerGroup],
        *,
        lock_step: bool,
        threaded: bool = False,
        may_spin: bool = False,
        recycle_episodes: int | None = None,
        frame_queue: str | None = None,
        total_instances: int | None = None,
    ) -> None:
        count = workers.workers[-1].instances.stop
        self.spec = workers.spec
        layout = shared_layout(workers.spec, count * workers.spec.agents)
        self._agents = (
            AgentStatus(count, workers.spec.agents) if workers.spec.is_multi_agent else None
        )
        self.slots, self._actions = workers.transport.memory.lay_out(layout)
        self.reset_seconds = 0.0
        self._workers = workers
        self._is_vector = workers.steps_as_batch
        self._lock_step = lock_step or self._is_vector
        self._worker_of = [worker for worker in workers.workers for _ in worker.instances]
        self._reported: dict[int, int] = {}  # Statuses that the collector has yet to take.
        self._is_new = [True] * count  # No action may be sent until the instance has reported.
        self._ended_at: dict[int, float] = {}  # For the trajectories that are resetting.
        self._infos: dict[int, dict[str, float]] = {}  # Each comes just before its episode's end.
        self._parked: set[int] = set()
        config = WorkerConfig(
            range(0), count, workers.transport.memory.handle, threaded, lock_step, may_spin,
            workers.step_timeout, recycle_episodes, frame_queue, total_instances or count,
        )  # fmt: skip

        def job(worker: EnvWorker) -> bytes:
            own_config = config._replace(instances=worker.instances)
            return protocol.pack_portably(("outpace_worker.ipc.step_job", own_config))

        workers.transport.waiter.may_spin = may_spin
        workers.start_jobs(job, self._on_message)

    @property
    def restarts(self) -> int:
        return self._workers.restarts

    def reset(self, seed: int) -> Array:
        while any(worker.pending for worker in self._workers.workers):
            self._workers.poll()
        self._reported.clear()
        self._parked.clear()
        if self._agents:
            self._agents.clear()
        self._is_new = [True] * len(self._is_new)
        self._workers.reset(seed)
        while not len(ids := self.recv(math.inf)):
            pass
        return ids

    def send(self, ids: Array, actions: Array) -> None:
        self._actions[ids] = actions
        shares: dict[EnvWorker, array[int]] = defaultdict(lambda: array("q"))
        for trajectory in (np.unique(ids // self.spec.agents) if self._agents else ids).tolist():
            # The instance may have been restarted since it reported.
            if not (self._is_new[trajectory] or trajectory in self._reported):
                shares[self._worker_of[trajectory]].append(trajectory)
        if self._is_vector and not (self._is_new[0] or self._reported):
            worker = self._worker_of[0]
            if not worker.pending:  # It ticks even when no trajectory has a new action.
                self._workers.send(worker, protocol.STEP, shares[worker].tobytes())
                worker.pending = 1
            return
        for worker, trajectories in shares.items():
            self._workers.send(worker, protocol.STEP, trajectories.tobytes())
            worker.pending += len(trajectories)

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        workers, reported = self._workers, self._reported
        workers.poll(0.0 if self._has_reports() else deadline)
        if not self._has_reports():
            return _NONE
        ids = sorted(reported) if self._lock_step else list(reported)
        if len(ids) > at_most and not self._lock_step:
            ids = ids[: int(at_most)]
        if self._agents:
            fresh, status = (
                (bool(reported.pop(instance) & STEP_DROPPED) for instance in ids),
                self.slots.status,
            )
            trajectories = np.concatenate(
                [_NONE, *map(self._agents.take, ids, fresh, repeat(status))]
            )
            for trajectory in trajectories[status[trajectories] & ENDED != 0].tolist():
                self.slots.final_info[trajectory] = self._infos.pop(trajectory, {})
            return trajectories
        statuses: Any = self.slots.status.data
        for trajectory in ids:
            statuses[trajectory] = reported.pop(trajectory)
        return np.array(ids, np.int64)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._workers.call(name, *args, **kwargs)

    def _has_reports(self) -> bool:
        if self._lock_step:
            return not (
                any(self._is_new) or any(worker.pending for worker in self._workers.workers)
            )
        return bool(self._reported)

    def _on_message(self, worker: EnvWorker, kind: int, payload: bytes) -> None:
        if kind == protocol.INFO:
            trajectory, info = json.loads(payload)
            self._infos[trajectory] = info
        elif kind == protocol.AGENT_STATUS and self._agents:
            if self._agents.add(payload):
                worker.restart_policy.note_episode_end(worker.steps)
        elif kind == STOPPED:
            for trajectory in worker.instances:
                self._is_new[trajectory] = True
                self._ended_at.pop(trajectory, None)
                if self._agents:
                    self._agents.drop_instance(trajectory)
                else:
                    self._infos.pop(trajectory, None)
                self._parked.discard(trajectory)
                # The new instance overwrites an unread observation, but not an episode's end.
                if ending := self._reported.pop(trajectory, 0) & ENDED:
                    self._reported[trajectory] = ending
        elif kind == protocol.REPORT:
            for code in memoryview(payload).cast("q"):
                self._on_report(worker, code >> STATUS_BITS, code & _STATUS_MASK)
            if self._is_vector:
                worker.pending = 0
            if self._parked and self._parked.issuperset(worker.instances):
                self._workers.recycle(worker)

    def _on_report(self, worker: EnvWorker, trajectory: int, status: int) -> None:
        earlier = self._reported.get(trajectory, 0)
        if self._is_new[trajectory]:
            self._is_new[trajectory] = False
            self._reported[trajectory] = status | (earlier or STEP_DROPPED)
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
            worker.restart_policy.note_episode_end(worker.steps)
        if status & (READY | PARKED):
            worker.pending -= 1
        elif not self._is_vector:
            self._ended_at[trajectory] = perf_counter()
