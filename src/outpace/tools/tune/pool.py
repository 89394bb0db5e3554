"""Run trials in worker processes, so that a trial that crashes or hangs does not end the study."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from outpace.collect.env_workers import MIN_START_SECONDS
from outpace.config.schema import Settings
from outpace.planner.inspection import InspectedEnv
from outpace.processes.faults import STEP_TIMEOUT
from outpace.processes.group import WorkerGroup
from outpace.processes.supervisor import Exit, Supervisor, Worker
from outpace.tools.tune.trials import FAILED, Outcome, Trial, TrialProgress
from outpace.tools.tune.worker import PRUNE, TrialConfig
from outpace.utils.machine import usable_cores
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock

_TIMEOUT_FACTOR = 5  # Times the longest silence so far.


@dataclass(eq=False, kw_only=True)
class _TrialWorker(Worker):
    cpus: Sequence[int] = ()
    trial: Trial | None = None
    last_message: float = 0.0


class TrialPool:
    def __init__(self) -> None:
        group = WorkerGroup("outpace.tools.tune.worker:serve", None, usable_cores())
        self._clock = AwakeClock(STEP_TIMEOUT)
        self._supervisor: Supervisor[_TrialWorker] = Supervisor(group, self, self._clock)
        self.workers = self._supervisor.workers
        self.workers.append(_TrialWorker())
        self._inbox: list[tuple[_TrialWorker, Any]] = []
        self._longest_silence = 0.0
        self._has_finished_a_trial = False

    @property
    def running(self) -> list[Trial]:
        return [worker.trial for worker in self.workers if worker.trial]

    @property
    def idle(self) -> list[_TrialWorker]:
        return [worker for worker in self.workers if not worker.trial and not worker.exit]

    def inspect_env(self, settings: Settings) -> InspectedEnv:
        self._request(self.workers[0], protocol.PROBE, settings)
        while not self._inbox:
            self._supervisor.poll()
        _, answer = self._inbox.pop(0)
        if isinstance(answer, Fault):
            raise answer.error()
        assert isinstance(answer, InspectedEnv)
        return answer

    def resize(self, cpus: list[list[int]]) -> None:
        """Have one worker for each list of CPUs."""
        self.workers.extend(_TrialWorker() for _ in cpus[len(self.workers) :])
        for worker, own in zip(self.workers, cpus, strict=True):
            worker.cpus = own

    def start(self, trial: Trial, config: TrialConfig) -> None:
        worker = self.idle[0]
        worker.trial = trial
        self._request(worker, protocol.START, config._replace(cpus=worker.cpus))

    def poll(
        self,
        should_prune: Callable[[Trial, TrialProgress], bool],
        on_end: Callable[[Trial, Outcome], None],
    ) -> None:
        self._supervisor.poll()
        while self._inbox:
            worker, message = self._inbox.pop(0)
            if (trial := worker.trial) is None:
                continue
            if not isinstance(message, TrialProgress):
                worker.trial = None
                self._has_finished_a_trial |= isinstance(message, Outcome)
                on_end(trial, _failure(message) if isinstance(message, Fault) else message)
            elif should_prune(trial, message):
                self._supervisor.send(worker, PRUNE)

    def close(self) -> None:
        self._supervisor.close()

    def on_message(self, worker: _TrialWorker, kind: int, payload: bytes) -> None:
        if worker.trial:
            now = self._clock.read()
            self._longest_silence = max(self._longest_silence, now - worker.last_message)
            worker.last_message = now
        if kind in (protocol.ANSWER, protocol.REPORT):
            self._inbox.append((worker, pickle.loads(payload)))

    def time_limit(self, worker: _TrialWorker) -> float:
        if worker.trial is None:
            return math.inf
        # Until a trial has ended, it is not known how long a start or an update may take.
        usual = self._longest_silence if self._has_finished_a_trial else MIN_START_SECONDS
        return max(STEP_TIMEOUT, _TIMEOUT_FACTOR * usual)

    def on_stop(self, worker: _TrialWorker, fault: Fault | None) -> float:
        return 0.0

    def on_exit(self, worker: _TrialWorker, exit: Exit) -> None:
        self._inbox.append((worker, exit.fault))

    def _request(self, worker: _TrialWorker, kind: int, value: Any) -> None:
        if worker.process is None:
            self._supervisor.start(worker)
        self._supervisor.restart_timer(worker)
        worker.last_message = worker.last_heard
        self._supervisor.send(worker, kind, pickle.dumps(value))


def _failure(fault: Fault) -> Outcome:
    if fault.instance is not None or fault.when:  # It comes from the env.
        return Outcome(FAILED, str(fault.error()))
    if fault.kind == Fault.HUNG:
        return Outcome(FAILED, "It stopped responding.")
    return Outcome(FAILED, fault.problem[:1].upper() + fault.problem[1:])
