"""Read the files that the probes write, as they appear, and delete each batch once it is read."""

from __future__ import annotations

import contextlib
import marshal
import math
import time
from array import array
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from outpace.tools.profile.samples import SectionSpan, StackSample, ThreadRecord, ThreadState
from outpace.tools.profile.stacks import parse_stack
from outpace_worker.profiler import counters
from outpace_worker.profiler.networks import ForwardPass
from outpace_worker.profiler.probe import LAUNCH_FILE

_MAX_ENDED_THREADS = 32  # Any more are merged into one record, to bound memory.
_SILENT_SECONDS = 2.0  # After this long with no sample, a process may have ended.


class Recording:
    """All times are seconds since the command was launched."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads: dict[tuple[str, int], ThreadRecord] = {}
        self.imported: set[str] = set()
        self.start = math.inf  # The first step of any env.
        self.end = math.inf
        (folder / LAUNCH_FILE).write_text(repr(time.time()))
        self._launch = perf_counter()

    @property
    def threads(self) -> list[ThreadRecord]:
        return list(self._threads.values())

    @property
    def has_env(self) -> bool:
        return self.start < math.inf

    def now(self) -> float:
        return perf_counter() - self._launch

    def count_live_steps(self) -> int:
        """Return a number that grows while any env steps. It may count some steps twice."""
        return sum(int(values[counters.STEPS]) for _, values in self._read_counters())

    def stop(self) -> None:
        """End the run now. Later reads still add the samples that were taken before now."""
        self.read()
        self.end = self.now()

    def read(self) -> None:
        # List the batches before reading the counters, so that the counters are never older.
        batches = sorted(self._folder.glob("*.batch"), key=lambda path: _parse_name(path)[1])
        is_running = self.end == math.inf
        if is_running:
            for path, values in self._read_counters():
                record = self._record_of(*_parse_name(path))
                record.update_counters(values, self.now())
                self.start = min(self.start, record.first_step or math.inf)
        for path in batches:
            with contextlib.suppress(OSError, EOFError):
                self._add_batch(_parse_name(path)[0], marshal.loads(path.read_bytes()))
                path.unlink()
        if is_running:
            self._merge_ended_threads()

    def _read_counters(self) -> list[tuple[Path, list[float]]]:
        found = []
        for path in self._folder.glob("*.counters"):
            with contextlib.suppress(OSError, ValueError):
                found.append((path, array("d", path.read_bytes()).tolist()))
        return [(path, values) for path, values in found if len(values) == counters.FIELDS]

    def _record_of(self, process: str, thread: int) -> ThreadRecord:
        if (process, thread) not in self._threads:
            self._threads[process, thread] = ThreadRecord(process, thread, started=self.now())
        return self._threads[process, thread]

    def _add_batch(self, process: str, batch: dict[str, Any]) -> None:
        self.imported.update(batch["imported"])
        for thread in {batch["main"], *batch["threads"]}:
            record = self._record_of(process, thread)
            record.started, record.ended = batch["started"], batch["ended"]
            record.is_main_thread = thread == batch["main"]
        for thread, time_taken, seconds, cpu, section, raw_stack, forward in batch["samples"]:
            end = min(time_taken, self.end)
            if (kept := end - (time_taken - seconds)) > 0:
                stack = parse_stack(raw_stack, keep_wrapper=section == counters.SCRIPT)
                state = ThreadState(section, stack, forward and ForwardPass(*forward))
                sample = StackSample(end, kept, cpu * kept / seconds, state)
                self._record_of(process, thread).add_sample(sample, self.start)
        for thread, data in batch["threads"].items():
            record = self._record_of(process, thread)
            for span in map(SectionSpan._make, data["spans"]):
                if span.end <= self.end:
                    record.add_span(span)
            for raw_stack in data["step_stacks"]:
                record.add_step_stack(parse_stack(raw_stack))
            for raw_stack, calls, updates in data["gradients"]:
                record.gradients[parse_stack(raw_stack)] = calls, updates

    def _merge_ended_threads(self) -> None:
        ended = [
            record
            for record in self.threads
            if self.now() - max(record.last_sampled, record.started) > _SILENT_SECONDS
            and record.pid
            and not psutil.pid_exists(record.pid)
        ]
        for record in ended[_MAX_ENDED_THREADS:]:
            self._record_of("0", 0).merge(self._threads.pop((record.process, record.thread)))
            (self._folder / f"{record.process}.{record.thread}.counters").unlink(missing_ok=True)


def _parse_name(path: Path) -> tuple[str, int]:
    """Return the process, and the number of the batch or the id of the thread."""
    process, number, _ = path.name.split(".")
    return process, int(number)
