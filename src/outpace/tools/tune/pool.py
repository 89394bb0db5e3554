"""Run trials side by side, each on cores of its own, and outlive any that crashes or hangs."""

from __future__ import annotations

import logging
import math
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from outpace.collect.env_workers import MIN_START_SECONDS
from outpace.config.schema import Settings
from outpace.planner.scout import InspectedEnv
from outpace.processes import faults
from outpace.processes.faults import STEP_TIMEOUT
from outpace.processes.group import WorkerGroup
from outpace.processes.worker_process import WorkerProcess
from outpace.tools.tune.trials import FAILED, Outcome, Trial
from outpace.tools.tune.worker import TrialConfig
from outpace.utils.format import duration
from outpace.utils.machine import usable_cores
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import AwakeClock

_HEADROOM = 1.25  # Other settings may keep more cores busy than the first trial's did.
_MEMORY_SHARE = 0.6
_PATIENCE = 5  # Times the longest silence of any trial that came to an end.

log = logging.getLogger("outpace")


@dataclass(eq=False)
class _Lane:
    cores: list[int] | None = None
    process: WorkerProcess | None = None
    trial: Trial | None = None
    began: float = 0.0
    heard_at: float = 0.0
    longest_silence: float = 0.0


class Lanes:
    def __init__(self) -> None:
        self._site = WorkerGroup("outpace.tools.tune.worker:serve", None, usable_cores())
        self._lanes = [_Lane()]
        self._clock = AwakeClock(STEP_TIMEOUT)
        self._usual_silence: float | None = None
        self._said: set[str] = set()

    def __len__(self) -> int:
        return len(self._lanes)

    @property
    def running(self) -> list[Trial]:
        return [lane.trial for lane in self._lanes if lane.trial]

    def scout(self, settings: Settings) -> InspectedEnv:
        self._send(self._lanes[0], protocol.PROBE, settings)
        while True:
            for _, answer in self._answers():
                if isinstance(answer, Fault):
                    raise answer.error()
                assert isinstance(answer, InspectedEnv)
                return answer

    def divide(self, count: int) -> None:
        """While no trial runs."""
        self._lanes += [_Lane() for _ in range(count - len(self._lanes))]
        cores, usable = _physical_cores(), usable_cores()
        while sum(map(len, cores[:-1])) >= usable:  # A container's quota may allow fewer.
            cores.pop()
        if count > len(cores):
            cores = [[thread] for threads in cores for thread in threads]
        width = len(cores) // count
        for place, lane in enumerate(self._lanes if count > 1 else ()):
            lane.cores = [each for core in cores[place * width :][:width] for each in core]

    def start(self, trial: Trial, order: TrialConfig) -> None:
        lane = next(lane for lane in self._lanes if not lane.trial)
        lane.trial, lane.longest_silence = trial, 0.0
        self._send(lane, protocol.START, order._replace(cores=lane.cores))

    def poll(self) -> list[tuple[Trial, Outcome]]:
        """Those that have ended. It waits a tenth of a second at most."""
        ended = []
        for lane, answer in self._answers():
            assert lane.trial is not None
            if isinstance(answer, Fault):
                took = perf_counter() - lane.began
                answer = Outcome(FAILED, _told(answer), wall_seconds=took)
            else:
                self._usual_silence = max(self._usual_silence or 0.0, lane.longest_silence)
            ended.append((lane.trial, answer))
            lane.trial = None
        return ended

    def close(self) -> None:
        self._site.close()

    def _send(self, lane: _Lane, kind: int, order: Any) -> None:
        lane.process = lane.process or self._site.start(lane)
        lane.began, lane.heard_at = perf_counter(), self._clock.read()
        lane.process.send(kind, pickle.dumps(order))

    def _answers(self) -> Iterator[tuple[_Lane, Any]]:
        senders, now = self._site.wait(self._clock.tick), self._clock.read()
        # Until a trial has ended, only a guess says how long a start or an update may take.
        usual = MIN_START_SECONDS if self._usual_silence is None else self._usual_silence
        limit = max(STEP_TIMEOUT, _PATIENCE * usual)
        for lane in self._lanes:
            if lane.process and (lane in senders or lane.process.status is not None):
                lane.longest_silence = max(lane.longest_silence, now - lane.heard_at)
                lane.heard_at = now
                yield from self._hear(lane, lane.process)
            elif lane.trial and now - lane.heard_at > limit:
                problem = f"the trial was silent for {duration(limit)}"
                yield lane, self._bury(lane, Fault(Fault.HUNG, problem))

    def _hear(self, lane: _Lane, process: WorkerProcess) -> Iterator[tuple[_Lane, Any]]:
        messages = process.receive()
        if messages is None or (not messages and process.status is not None):
            fault = self._bury(lane, None)
            if lane.trial or self._usual_silence is None:
                yield lane, fault
        for kind, payload in messages or ():
            if kind == protocol.ANSWER:
                yield lane, pickle.loads(payload)
            elif kind == protocol.LOG and (text := pickle.loads(payload)[1]) not in self._said:
                self._said.add(text)
                log.warning("%s", text)

    def _bury(self, lane: _Lane, fault: Fault | None) -> Fault:
        process, lane.process = lane.process, None
        assert process is not None
        self._site.disconnect(process)
        return faults.completed(fault, *self._site.reap(process, is_hung=fault is not None))


def room_for(first: Outcome, inspected: InspectedEnv, settings: Settings) -> tuple[int, str]:
    """How many trials like the first fit side by side, and if only one does, why."""
    env, physical = inspected.env, _physical_cores()
    if settings.ray or first.device != "cpu":
        return 1, f"they would share the {'cluster' if settings.ray else 'GPU'}"
    is_limited = env.takes_index or env.runs_as or settings.max_copies
    if is_limited or env.is_connected or env.may_be_one_server:
        return 1, "their copies of the env might meet at a port or a server"
    if not physical or first.cores is None:
        return 1, "it is not known that they would leave each other's cores alone"
    threads = len(physical[0])  # Those of one core slow each other, so a lane takes them all.
    width = threads * max(1, math.ceil(_HEADROOM * first.cores / threads - 1 / 4))
    by_cores, by_memory = (
        inspected.cores // width,
        _MEMORY_SHARE * inspected.free_bytes / first.bytes,
    )
    why = "cores" if by_cores < 2 else "memory"
    return max(1, int(min(by_cores, by_memory))), f"one takes over half of the {why}"


def _physical_cores() -> list[list[int]]:
    """The hardware threads of each. None, on a system that cannot confine a process to some."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def _told(fault: Fault) -> str:
    is_the_envs = fault.instance is not None or fault.when
    return str(fault.error()) if is_the_envs else fault.problem[:1].upper() + fault.problem[1:]
