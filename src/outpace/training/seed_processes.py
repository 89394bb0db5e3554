"""The `train` command's seeds: each trains in a process of its own, and as many at once as fit."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from outpace.config import stored
from outpace.config.schema import Settings
from outpace.planner.inspection import inspect_env
from outpace.planner.side_by_side import Usage, UsageMeter, jobs_that_fit
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.history import read_history
from outpace.run.summary import Run
from outpace.training.learner_setup import inherit
from outpace.training.seeds import Group, settings_for
from outpace.training.session import prepare_settings
from outpace.utils.console import BAD_USAGE
from outpace.utils.logs import print_line
from outpace.utils.python_command import python_command
from outpace.utils.signals import stopping_on_signals
from outpace.viewer.server_process import server_process
from outpace_worker.errors import OutpaceError, UsageError

_ENTRY_POINT = "outpace.training.parent_process:supervise_seed"
_POLL_SECONDS = 0.1
_MEASURED_SECONDS = 1.5

log = logging.getLogger("outpace")


class _SeedProcess:
    """It runs what `outpace train` does, so a crash restarts only this seed."""

    def __init__(self, folder: RunFolder, config: Path) -> None:
        self.folder = folder
        command: dict[str, Any] = {"settings": (str(config), None, None, {}), "parent": os.getpid()}
        command |= {"out": str(folder.path), "resume": True, "watch": False, "json": True}
        self._output = config.with_suffix(".json")
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                python_command(_ENTRY_POINT, json.dumps(command)),
                stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE,
                text=True, errors="replace",
            )  # fmt: skip
        self._printer = threading.Thread(target=self._print_its_lines, daemon=True)
        self._printer.start()

    def result(self) -> Run | OutpaceError:
        self._printer.join(1)  # A simulator that it left behind may hold the pipe.
        text, status = self._output.read_text(), self.process.returncode
        data = json.loads(text) if text else {"error": f"It exited with status {status}."}
        if "error" in data:
            return (UsageError if status == BAD_USAGE else OutpaceError)(data["error"])
        return Run._from_json(data)

    def _print_its_lines(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                print_line(f"{self.folder.path.name}: {line.rstrip()}")


class SeedProcesses:
    def __init__(self, group: RunFolder, user_settings: dict[str, Any], watch: bool) -> None:
        self._group, self._watch = group, watch
        self._user_settings = stored.with_absolute_names(user_settings)
        self._waiting = list(range(user_settings["seeds"]))
        self._running: dict[int, _SeedProcess] = {}
        self._results: dict[int, Run | OutpaceError] = {}
        self._jobs: int | None = None  # Unknown until one seed has been measured.
        self._meter: tuple[int, UsageMeter, float] | None = None  # Whose, and until when.
        self._has_signal = False

    def run(self) -> Group:
        settings = settings_for(self._group, 0, self._user_settings)
        self._settings = prepare_settings(inherit(settings)[1])[0]
        # A simulator may allow only one instance, so it is inspected before any seed starts.
        is_alone = self._settings.ray or len(self._waiting) == 1
        self._inspected = None if is_alone else inspect_env(self._settings.without("callback"))
        with contextlib.ExitStack() as stack:
            configs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outpace-")))
            stack.enter_context(stopping_on_signals(self._interrupt))
            stack.callback(self._interrupt_running)
            while self._running or (self._waiting and not self._has_signal):
                self._start_those_that_fit(configs)
                time.sleep(_POLL_SECONDS)
                if self._watch and self._group.seeds():
                    self._watch = False
                    log.info("%s", stack.enter_context(server_process(self._group)))
                self._collect_results()
        return self._group_or_error()

    def _start_those_that_fit(self, configs: Path) -> None:
        if self._jobs is None and self._running and self._waiting:
            with contextlib.suppress(psutil.Error):  # It has just ended.
                self._jobs = self._measured_jobs(*next(iter(self._running.items())))
        while self._waiting and len(self._running) < (self._jobs or 1) and not self._has_signal:
            index = self._waiting.pop(0)
            config = configs / f"seed-{index}.yaml"
            config.write_text(stored.text_of(settings_for(self._group, index, self._user_settings)))
            self._running[index] = _SeedProcess(self._group.seed(index), config)

    def _measured_jobs(self, index: int, seed: _SeedProcess) -> int | None:
        """Measure from the second update on, when the run does all that it ever will."""
        if self._inspected is None:
            return 1
        if self._meter is None or self._meter[0] != index:
            rows = read_history(seed.folder.metrics, {"steps", "seconds"}).latest
            session = (journal.sessions(seed.folder.journal) or [{"time": 0}])[-1]
            is_its_own = session["time"] > psutil.Process(seed.process.pid).create_time() - 1
            if not (is_its_own and sum(row["steps"] > session["steps"] for row in rows) > 1):
                return None
            self._meter = index, UsageMeter(seed.process.pid), time.monotonic() + _MEASURED_SECONDS
        _, meter, until = self._meter
        meter.measure()
        if time.monotonic() < until:
            return None
        plan, cores = journal.sessions(seed.folder.journal)[-1]["plan"], meter.busy_cores
        if cores and not self._inspected.env.waits:  # On a busy machine it gets less than it wants.
            cores = max(cores, plan["workers"])
        usage = Usage(plan["device"], cores, meter.peak_bytes)
        jobs, reason = jobs_that_fit(usage, self._inspected, self._settings)
        if jobs > 1 and Settings.of(seed.folder.settings()).algorithm.is_off_policy:
            jobs, reason = 1, "a replay and its updates take the memory and the time that are free"
        how_many = f"{jobs} at a time" if jobs > 1 else f"one at a time, because {reason}"
        log.info("Seeds train %s.", how_many)
        return jobs

    def _collect_results(self) -> None:
        for index, seed in list(self._running.items()):
            if seed.process.poll() is not None:
                result = self._results[index] = self._running.pop(index).result()
                if isinstance(result, Run):
                    self._has_signal |= result.stopped_by == "signal"
                elif not self._has_signal and (
                    isinstance(result, UsageError) or not seed.folder.holds_a_run()
                ):
                    raise result  # The other seeds would fail in the same way.

    def _group_or_error(self) -> Group:
        results = dict(sorted(self._results.items()))
        runs = [each for each in results.values() if isinstance(each, Run)]
        failed = {i: each for i, each in results.items() if not isinstance(each, Run)}
        if self._has_signal and not runs:
            raise KeyboardInterrupt
        if failed and not self._has_signal:
            causes = " ".join(f"seed-{index}: {error}" for index, error in failed.items())
            raise OutpaceError(f"{causes} The other seeds are saved in {self._group.path}")
        return Group(self._group.path, runs, self._has_signal)

    def _interrupt(self) -> None:
        self._has_signal = True
        for seed in self._running.values():
            if os.name == "posix":  # On Windows, Ctrl-C has reached it already.
                seed.process.send_signal(signal.SIGTERM)

    def _interrupt_running(self) -> None:
        """After an error or a second signal, let the seeds save, or else end."""
        for seed in self._running.values():
            seed.process.terminate()
        for seed in self._running.values():
            seed.process.wait()
