"""The worker process of `tune`. It trains one trial after another, so it imports only once."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from outpace.planner.inspection import inspect_env
from outpace.planner.side_by_side import UsageMeter
from outpace.run.folder import RunFolder
from outpace.tools.tune.trials import FAILED, INTERRUPTED, NOT_COMPARABLE, Outcome, TrialProgress
from outpace.training.session import SessionOptions, run_session
from outpace.utils.format import duration
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection

PRUNE = protocol.RECYCLE


class TrialConfig(NamedTuple):
    settings: dict[str, Any]
    folder: Path
    time_limit: float
    measures_usage: bool  # Of cores and memory.
    cpus: Sequence[int] = ()  # The trial is pinned to these, if there are any.


def serve(connection: Connection) -> None:
    while True:
        kind, payload = connection.next()
        if kind == PRUNE:  # The trial ended before the message arrived.
            continue
        request = pickle.loads(payload)
        answer: Any
        try:
            answer = inspect_env(request) if kind == protocol.PROBE else _train(request, connection)
        except (Exception, SystemExit) as error:
            answer = Fault.of(error if isinstance(error, Exception) else RuntimeError("sys.exit()"))
        connection.send_object(protocol.ANSWER, answer)


def _train(config: TrialConfig, connection: Connection) -> Outcome:
    if config.cpus:
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):  # The thread has just ended.
                os.sched_setaffinity(thread.id, config.cpus)
    began, directory = perf_counter(), os.getcwd()
    folder, monitor = RunFolder(config.folder), _TrialMonitor(config, connection)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.collect)  # Now, so that it does not slow the next trial.
        stack.callback(os.chdir, directory)
        stack.enter_context(folder.locked())  # A locked folder is followed if the study is moved.
        folder.refuse_if_occupied()
        stack.callback(lambda: shutil.rmtree(folder.replay, ignore_errors=True))
        options = SessionOptions(began, should_prune=monitor.should_stop)
        run = run_session(folder, config.settings, None, options, new=False)
    stopped_by, error = INTERRUPTED if run.stopped_by == "signal" else str(run.stopped_by), ""
    if run.rating is not None:  # Only playing a game shows that it is zero-sum.
        stopped_by, error = FAILED, NOT_COMPARABLE
    elif run.mean_return is None and stopped_by in ("time", "steps"):
        stopped_by = FAILED
        error = f"No episode ended in {duration(run.seconds)}. Raise --trial-time."
    return Outcome(
        stopped_by,
        error,
        seconds=run.seconds,
        wall_seconds=perf_counter() - began,
        steps=run.steps,
        mean_return=run.mean_return,
        device=run.plan["device"],
        cores=monitor.usage.busy_cores,
        bytes=monitor.usage.peak_bytes,
    )


class _TrialMonitor:
    """Reports a trial's progress to the study, and never waits for an answer."""

    def __init__(self, config: TrialConfig, connection: Connection) -> None:
        self.usage = UsageMeter(os.getpid())
        self._config, self._connection = config, connection
        self._next_report = 0.0

    def should_stop(self, row: dict[str, Any]) -> bool:
        if "rating" in row:
            return True
        seconds: float = row["seconds"]
        if seconds >= self._next_report:
            self._next_report = min(1.1 * seconds, seconds + 1)
            self._connection.send_object(
                protocol.REPORT, TrialProgress(seconds, row["mean_return"])
            )
            if self._config.measures_usage:
                self.usage.measure()
        # PRUNE is the only message that can arrive during a trial.
        return seconds >= self._config.time_limit or self._connection.receive(0) is not None
