"""Run the command with the probe loaded, and read the recording until the command has ended."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from outpace.tools.profile.activities import has_activity
from outpace.tools.profile.recording import Recording
from outpace.tools.profile.samples import ThreadRecord, ThreadState
from outpace.tools.profile.signals import SignalForwarder, send_signal
from outpace.tools.profile.usage import UsageMonitor
from outpace.utils import format
from outpace_worker import profiler
from outpace_worker.errors import UsageError
from outpace_worker.profiler import counters, libraries
from outpace_worker.profiler.probe import INTERRUPTED_FILE
from outpace_worker.profiler.sampler import FLUSH_SECONDS

_HOOK_FOLDER = Path(profiler.__file__).with_name("hook")
_SETUP_FUNCTIONS = re.compile(r"_*(init|make|load|build|setup|create|connect|reset)(_.*)?")
# All of these are in seconds.
_POLL_INTERVAL = 0.05
_LONG_RUN, _LONG_RUN_READ_INTERVAL = 10.0, 1.0  # Reading takes CPU time away from the script.
_INTERRUPT_GRACE, _TERMINATE_GRACE = 10.0, 3.0
_MAX_SETUP = 120.0
_ORPHAN_WAIT = 1.0


@dataclass(frozen=True)
class FinishedScript:
    command: list[str]
    recording: Recording
    monitor: UsageMonitor
    status: int  # As a shell reports it: 128 + N after signal N.
    stopped_by: str  # "exit", "duration" or "signal".


def run_script(command: list[str], duration: float) -> FinishedScript:
    signals = SignalForwarder()
    scratch = tempfile.TemporaryDirectory(prefix="outpace-profile-", ignore_cleanup_errors=True)
    with scratch as folder, signals.catching():
        recording = Recording(Path(folder))
        process = _launch(command, folder)
        script = _RunningScript(process, recording, signals, Path(folder))
        stopped_by = script.record(duration)
        recording.stop()
        script.monitor.stop()
        if stopped_by != "exit":
            script.shut_down(stopped_by, duration)
        recording.read()
    status = 128 - process.returncode if process.returncode < 0 else process.returncode
    return FinishedScript(command, recording, script.monitor, status, stopped_by)


def _launch(command: list[str], folder: str) -> subprocess.Popen[bytes]:
    paths = filter(None, (str(_HOOK_FOLDER), os.environ.get("PYTHONPATH")))
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OUTPACE_PROFILE": folder,
        "OUTPACE_PROFILER": str(os.getpid()),
    }
    try:
        # The script inherits any file descriptors that a shell or a scheduler opened for it.
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        script = command[0] if command[0].endswith(".py") else "train.py"
        raise UsageError(
            f"{command[0]!r} cannot be run: {error.strerror}. Give the whole command, as in "
            f"`outpace profile -- python {script}`."
        ) from None


class _RunningScript:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        recording: Recording,
        signals: SignalForwarder,
        folder: Path,
    ) -> None:
        self._folder = folder
        self._process, self._recording, self._signals = process, recording, signals
        self.monitor = UsageMonitor(process.pid)

    def record(self, duration: float) -> str:
        """Read the recording until the run should stop, and return the reason."""
        recording = self._recording
        while True:
            elapsed = recording.now() - recording.start
            interval = _LONG_RUN_READ_INTERVAL if elapsed > _LONG_RUN else FLUSH_SECONDS
            self._wait(min(interval, duration - elapsed))
            if self._signals.forward(self.monitor.processes):
                return "signal"
            if self._process.returncode is not None:
                return "exit"
            recording.read()
            self.monitor.measure_if_due(recording.now())
            if duration < math.inf and self._seconds_worked() >= duration:
                return "duration"

    def shut_down(self, stopped_by: str, duration: float) -> None:
        """Wait for an interrupted script to end, and terminate it if it does not.

        A script that still steps after the grace period is terminated. One that has stopped may be
        saving. It gets a second period after --duration, and no limit after a first Ctrl-C.
        """
        recording = self._recording
        known = self.monitor.last_processes() + self.monitor.processes()
        start, steps, deadline = recording.now(), recording.count_live_steps(), math.inf
        if stopped_by == "duration":
            _notify(f"{format.duration(duration)} are over. Interrupting the script, like Ctrl-C.")
            (self._folder / INTERRUPTED_FILE).touch()
            send_signal(signal.SIGINT, self.monitor.processes())
            deadline = start + 2 * _INTERRUPT_GRACE
        while self._process.returncode is None or self._is_still_stepping(known):
            self._wait(FLUSH_SECONDS)
            recording.read()
            if self._signals.forward(self.monitor.processes):
                deadline = min(deadline, recording.now() + _TERMINATE_GRACE)
            waited = recording.now() - start
            if waited < _INTERRUPT_GRACE / 2:  # The script may finish its episode or its rollout.
                steps = recording.count_live_steps()
            still_steps = waited > _INTERRUPT_GRACE and recording.count_live_steps() > steps
            if still_steps or recording.now() > deadline:
                self._terminate(known)
                return

    def _is_still_stepping(self, processes: list[psutil.Process]) -> bool:
        """A shell's background job ignores SIGINT, so it may keep stepping after the shell ends."""
        steppers = {record.pid for record in self._recording.threads if record.step_calls}
        if not any(each.pid in steppers and each.is_running() for each in processes):
            return False
        steps = self._recording.count_live_steps()
        time.sleep(_ORPHAN_WAIT)
        return self._recording.count_live_steps() > steps

    def _terminate(self, known: list[psutil.Process]) -> None:
        _notify("The script has not ended. Terminating it.")
        processes = list({*known, *self.monitor.processes()})
        send_signal(signal.SIGTERM, processes)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TERMINATE_GRACE)
        descendants = [each for each in processes if each.pid != self._process.pid]
        psutil.wait_procs(descendants, _ORPHAN_WAIT)
        send_signal(getattr(signal, "SIGKILL", signal.SIGTERM), processes)
        self._process.wait()

    def _seconds_worked(self) -> float:
        """Count from the first step. Before it, count all the time except imports and set-up."""
        recording, now = self._recording, self._recording.now()
        if recording.has_env:
            return now - recording.start
        setups = [_setup_seconds(each, now) for each in recording.threads if each.ended is None]
        # With no batch from any probe yet, allow the time that the first one needs.
        return now - min(max(setups, default=2 * FLUSH_SECONDS), _MAX_SETUP)

    def _wait(self, seconds: float) -> None:
        """Return early if the script exits, or if a signal arrives."""
        until = self._recording.now() + seconds
        while self._process.poll() is None and not self._signals.has_pending:
            if self._recording.now() >= until:
                return
            time.sleep(_POLL_INTERVAL)


def _setup_seconds(record: ThreadRecord, now: float) -> float:
    """The time since the last sample is counted as set-up too, since it may be."""
    sampled = sum(seconds for state, (seconds, _) in record.before.items() if _is_setup(state))
    return sampled + now - record.last_sampled


def _is_setup(state: ThreadState) -> bool:
    return (
        state.section == counters.RESET
        or has_activity(state.stack, libraries.IMPORTING, libraries.STARTING)
        or any(_SETUP_FUNCTIONS.fullmatch(frame.function) for frame in state.stack)
    )


def _notify(text: str) -> None:
    print(f"\nOutpace: {text}", file=sys.stderr, flush=True)
