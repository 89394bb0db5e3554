"""Build a Perfetto trace of the end of a run, with each thread's env calls and sampled stacks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from outpace.tools.profile.breakdown import SECTION_PHASES
from outpace.tools.profile.roles import RunThreads, ThreadProfile
from outpace.utils.trace import Trace
from outpace_worker.profiler import counters
from outpace_worker.profiler.lines import is_standard

_MAX_DEPTH = 12


class _FlameColumn(NamedTuple):
    start: float
    end: float
    frames: list[tuple[str, str]]  # The phase comes first, and then each function with its file.


def build_trace(run: RunThreads, timeline: list[dict[str, Any]]) -> Trace:
    trace, trainer_pid = Trace(), run.trainer.record.pid
    shown = [t for t in run.all if t is run.trainer or t in run.workers or t.classifier.learns]
    for pid in {thread.record.pid for thread in shown}:
        trace.name_process(pid, "trainer" if pid == trainer_pid else "worker")
    for thread in shown:
        record = thread.record
        row = "main" if record.is_main_thread else f"thread {record.thread}"
        for span in record.spans:
            if span.section != counters.SCRIPT:
                phase = SECTION_PHASES[span.section]
                trace.slice(record.pid, f"{row}: env calls over 1 ms", phase, span.start, span.end)
        for (name, file), start, end in _merge_columns(_flame_columns(thread), depth=0):
            trace.slice(record.pid, f"{row}: samples", name, start, end, file=file)
    for column in timeline:
        for key in ("steps_per_second", "busy_cores", "gpu_busy"):
            if column[key] is not None:
                trace.count(trainer_pid, key, run.start + column["start"], {"mean": column[key]})
    return trace


def _flame_columns(thread: ThreadProfile) -> list[_FlameColumn]:
    columns: list[_FlameColumn] = []
    for sample in thread.record.recent:
        frames = [(f.function, f.file) for f in sample.state.stack if not is_standard(f.file)]
        phase = thread.classifier.classify(sample.state).phase
        start = max(sample.start, columns[-1].end if columns else 0.0)
        columns.append(_FlameColumn(start, sample.end, [(phase, ""), *frames[:_MAX_DEPTH]]))
    return columns


def _merge_columns(
    columns: list[_FlameColumn], depth: int
) -> Iterator[tuple[tuple[str, str], float, float]]:
    """Merge neighbours that have the same frame at this depth into one slice, and go deeper."""
    for frame, group in groupby(columns, lambda column: column.frames[depth : depth + 1]):
        if frame:
            neighbours = list(group)
            yield frame[0], neighbours[0].start, neighbours[-1].end
            yield from _merge_columns(neighbours, depth + 1)
