"""The process in which one trial after another trains, so that none pays for imports."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from outpace.planner.scout import inspect_env
from outpace.run.folder import RunFolder
from outpace.tools.tune.trials import CUT, FAILED, Bar, Outcome
from outpace.training.session import SessionOptions, run_session
from outpace.utils.format import duration
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection

_CURVE_STEP = 1.1  # From the time of one point to that of the next.
_SAMPLING_STEP = 1.5


class TrialConfig(NamedTuple):
    settings: dict[str, Any]
    folder: Path
    bar: Bar
    cores: list[int] | None  # Those that it is confined to.
    is_measured: bool  # For the cores and the memory that it takes.


def serve(link: Connection) -> None:
    while True:
        kind, payload = link.next()
        order = pickle.loads(payload)
        try:
            answer: Any = inspect_env(order) if kind == protocol.PROBE else _train(order, link)
        except (Exception, SystemExit) as error:
            answer = Fault.of(error if isinstance(error, Exception) else RuntimeError("sys.exit()"))
        link.tell(protocol.ANSWER, answer)


def _train(order: TrialConfig, link: Connection) -> Outcome:
    if order.cores:
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):  # It has just ended.
                os.sched_setaffinity(thread.id, order.cores)
    began, referee, home = perf_counter(), _Referee(order, link), os.getcwd()
    folder = RunFolder(order.folder)
    try:
        with folder.locked():  # From the start, so that it is followed if the study is moved.
            folder.refuse_if_occupied()
            try:
                launch = SessionOptions(began, is_hopeless=referee.is_hopeless)
                run = run_session(folder, order.settings, None, launch, new=False)
            finally:
                shutil.rmtree(folder.replay, ignore_errors=True)  # Gigabytes, perhaps.
    finally:
        os.chdir(home)
        gc.collect()  # Now, and not on the next trial's time.
    stopped_by = CUT if run.stopped_by == "signal" else str(run.stopped_by)
    outcome = Outcome(
        stopped_by, "", run.seconds, perf_counter() - began, run.steps, run.mean_return,
        referee.curve, run.plan["device"], referee.cores, referee.bytes,
    )  # fmt: skip
    if run.mean_return is None and stopped_by in ("time", "steps"):
        problem = f"No episode ended in {duration(run.seconds)}. Raise --trial-time."
        return replace(outcome, stopped_by=FAILED, error=problem)
    return outcome


class _Referee:
    """It judges by a bar that was set beforehand, so a trial never waits for the study."""

    def __init__(self, order: TrialConfig, link: Connection) -> None:
        self.curve: list[list[float]] = []
        self.cores: float | None = None
        self.bytes = 0
        self._order, self._link, self._marks = order, link, list(order.bar.marks)
        self._best: float | None = None
        self._first_sample: tuple[float, float] | None = None
        self._sampled_at = self._shown_at = 0.0

    def is_hopeless(self, row: dict[str, Any]) -> bool:
        seconds, earned = row["seconds"], row["mean_return"]
        if not self._shown_at or seconds > self._shown_at + 1:
            self._shown_at = seconds
            self._link.send(protocol.ALIVE)
        if self._order.is_measured and seconds > _SAMPLING_STEP * self._sampled_at:
            self._sampled_at = seconds
            self._sample()
        if earned is not None:
            self._best = earned if self._best is None else max(self._best, earned)
            if not self.curve or seconds > _CURVE_STEP * self.curve[-1][0]:
                self.curve.append([seconds, earned])
        while self._marks and seconds >= self._marks[0][0]:
            least = self._marks.pop(0)[1]
            if self._best is not None and self._best < least:
                return True
        return bool(seconds >= self._order.bar.most_seconds)

    def _sample(self) -> None:
        cpu, memory = 0.0, 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        self.bytes = max(self.bytes, memory)
        if self._first_sample:
            self.cores = (cpu - self._first_sample[0]) / (perf_counter() - self._first_sample[1])
        else:
            self._first_sample = cpu, perf_counter()
