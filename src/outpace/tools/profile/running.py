"""Run the command with the probe inside, and keep reading until it has ended."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from outpace.tools.profile import interrupts
from outpace.tools.profile.frames import is_getting_ready
from outpace.tools.profile.recording import Recording
from outpace.tools.profile.samples import Track
from outpace.tools.profile.usage import Monitor
from outpace.utils import format
from outpace_worker import profiler
from outpace_worker.errors import UsageError
from outpace_worker.profiler.sampler import FLUSH_SECONDS

_HOOK = Path(profiler.__file__).with_name("hook")
_GLANCE = 0.05
_LONG_RUN, _LATE_PAUSE = 10.0, 1.0
_GRACE, _LAST_GRACE = 10.0, 3.0  # After an interrupt, and after SIGTERM.
_LONGEST_START, _ORPHANS_STEP = 120.0, 1.0


@dataclass(frozen=True)
class Outcome:
    recording: Recording
    monitor: Monitor
    status: int  # As a shell gives it.
    stopped_by: str  # exit, duration or signal.


def run(command: list[str], duration: float) -> Outcome:
    signals = interrupts.Interrupts()
    scratch = tempfile.TemporaryDirectory(prefix="outpace-profile-", ignore_cleanup_errors=True)
    with scratch as folder, signals.catching():
        recording = Recording(Path(folder))
        script = _start(command, folder)
        monitor = Monitor(script.pid)
        watch = _Watch(script, recording, monitor, signals)
        stopped_by = watch.until_it_should_stop(duration)
        recording.stop()
        watch.family = [] if stopped_by == "exit" else monitor.last_seen() + monitor.family()
        if stopped_by == "duration":
            _say(f"{format.duration(duration)} are over. Interrupting the script, as Ctrl-C would.")
            interrupts.send(signal.SIGINT, monitor.family())
        watch.until_it_ends(is_patient=stopped_by == "signal")
        recording.read()
    status = script.returncode
    return Outcome(recording, monitor, 128 - status if status < 0 else status, stopped_by)


def _start(command: list[str], folder: str) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"PYTHONPATH": path, "OUTPACE_PROFILE": folder}
    variables["OUTPACE_PROFILER"] = str(os.getpid())
    try:
        # It inherits whatever a shell or a scheduler opened for it.
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        is_script = command[0].endswith(".py")
        example = f"python {command[0] if is_script else 'train.py'}"
        raise UsageError(
            f"{command[0]!r} cannot be run: {error.strerror}. Give the whole command, as in "
            f"`outpace profile -- {example}`."
        ) from None


@dataclass
class _Watch:
    script: subprocess.Popen[bytes]
    recording: Recording
    monitor: Monitor
    signals: interrupts.Interrupts
    family: list[psutil.Process] = field(default_factory=list)  # As it was when told to stop.

    def until_it_should_stop(self, duration: float) -> str:
        recording = self.recording
        while True:
            # Reading takes a core from the script, and a long run needs no closer watch.
            is_long = recording.now() - recording.begin > _LONG_RUN
            pause = _LATE_PAUSE if is_long else FLUSH_SECONDS
            self._wait(min(pause, recording.begin + duration - recording.now()))
            if self.signals.is_pending and self.signals.pass_on(self.monitor.family):
                return "signal"
            if self.script.returncode is not None:
                return "exit"
            recording.read()
            self.monitor.read(recording.now())
            if duration < math.inf and self._seconds_of_work() >= duration:
                return "duration"

    def until_it_ends(self, is_patient: bool) -> None:
        """A script that has stopped stepping may be saving, which someone's Ctrl-C waits for."""
        recording, family = self.recording, self.monitor.family
        since, steps = recording.now(), recording.steps
        while self.script.returncode is None or self._has_a_stepping_orphan():
            self._wait(FLUSH_SECONDS)
            recording.read()
            if self.signals.pass_on(family):
                is_patient, since = False, min(since, recording.now() - 2 * _GRACE + _LAST_GRACE)
            waited = recording.now() - since
            if waited < _GRACE / 2:
                steps = recording.steps
            elif waited > _GRACE and (
                recording.steps > steps or (waited > 2 * _GRACE and not is_patient)
            ):
                return self._end_it()
        return None

    def _has_a_stepping_orphan(self) -> bool:
        """A shell's background job ignores SIGINT, and outlives the shell."""
        steppers = {track.pid for track in self.recording.tracks if track.calls}
        if not any(each.pid in steppers and each.is_running() for each in self.family):
            return False
        steps = self.recording.steps
        time.sleep(_ORPHANS_STEP)
        return self.recording.steps > steps

    def _end_it(self) -> None:
        _say("The script has not ended. Terminating it.")
        family = list({*self.family, *self.monitor.family()})
        interrupts.send(signal.SIGTERM, family)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.script.wait(_LAST_GRACE)
        psutil.wait_procs([each for each in family if each.pid != self.script.pid], _ORPHANS_STEP)
        interrupts.send(getattr(signal, "SIGKILL", signal.SIGTERM), family)
        self.script.wait()

    def _seconds_of_work(self) -> float:
        """Since the first step. Until there is one, all but imports and set-up counts."""
        recording = self.recording
        if recording.begin < math.inf:
            return recording.now() - recording.begin
        alive = [track for track in recording.tracks if track.ended is None]
        unheard = 0.0 if alive else 2 * FLUSH_SECONDS
        readying = max((_seconds_getting_ready(t, recording.now()) for t in alive), default=unheard)
        return recording.now() - min(readying, _LONGEST_START)

    def _wait(self, seconds: float) -> None:
        until = self.recording.now() + seconds
        while self.script.poll() is None and not self.signals.is_pending:
            if self.recording.now() >= until:
                return
            time.sleep(_GLANCE)


def _seconds_getting_ready(track: Track, now: float) -> float:
    """What has not been reported yet may be that too."""
    seen = sum(seconds for sight, (seconds, _) in track.before.items() if is_getting_ready(sight))
    return seen + now - track.last_seen


def _say(text: str) -> None:
    print(f"\nOutpace: {text}", file=sys.stderr, flush=True)
