"""The workers of a vector env: send a request to each of them, and wait for all replies."""

from __future__ import annotations

import math
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

from outpace.processes import faults
from outpace.processes.group import WorkerGroup
from outpace.processes.supervisor import Exit, Supervisor, Worker
from outpace.tools.vector.worker import EXCEPTION
from outpace_worker.errors import Fault, WorkerTraceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock


@dataclass(eq=False, kw_only=True)
class _VectorWorker(Worker):
    instances: range
    reply: protocol.Message | None = None


class VectorPool:
    def __init__(self, group: WorkerGroup, env_ranges: list[range], step_timeout: float) -> None:
        self.timeout = math.inf  # The client sets it once the envs are made.
        self.is_closed = False
        self.pending: set[_VectorWorker] = set()  # The workers that have not replied yet.
        self._supervisor: Supervisor[_VectorWorker]
        self._supervisor = Supervisor(group, self, AwakeClock(step_timeout))
        self._workers = self._supervisor.workers
        self._workers.extend(_VectorWorker(instances=instances) for instances in env_ranges)

    def start(self) -> None:
        for worker in self._workers:
            self._supervisor.start(worker)

    def request(self, kind: int, payloads: list[bytes]) -> None:
        for worker, payload in zip(self._workers, payloads, strict=True):
            self.pending.add(worker)
            self._supervisor.send(worker, kind, payload)
            self._supervisor.restart_timer(worker)

    def wait(self) -> list[Any]:
        """Return the results of all workers in order. An env's exception is raised again here."""
        while self.pending:
            self._supervisor.poll()
        results = []
        for worker in self._workers:
            assert worker.reply is not None
            kind, payload = worker.reply
            if kind == EXCEPTION:
                error, stack = pickle.loads(payload)
                raise error from WorkerTraceback(stack)
            if payload:
                results += pickle.loads(payload)
        return results

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.pending.clear()
            self._supervisor.close()

    def on_message(self, worker: _VectorWorker, kind: int, payload: bytes) -> None:
        worker.reply = kind, payload
        self.pending.remove(worker)

    def time_limit(self, worker: _VectorWorker) -> float:
        return self.timeout if worker in self.pending else math.inf

    def on_stop(self, worker: _VectorWorker, fault: Fault | None) -> NoReturn:
        """Close and raise, because neither library can report a restart to the trainer."""
        assert worker.exit is not None
        self.close()
        fault = faults.with_instance(worker.exit.result().fault, worker.instances)
        raise fault.error("The vector env is now closed.")

    def on_exit(self, worker: _VectorWorker, exit: Exit) -> None:
        """This is never called, because `on_stop` raises."""
