"""The run over time: its phases, steps/s, use of the machine, and stalls."""

from __future__ import annotations

import math
from typing import Any

from outpace.tools.profile.breakdown import PHASES, SECTION_PHASES, STARTUP
from outpace.tools.profile.roles import RunThreads, ThreadProfile
from outpace.tools.profile.samples import SectionSpan
from outpace.tools.profile.usage import UsageMonitor
from outpace_worker.profiler import counters

_MAX_COLUMNS, _MIN_COLUMN_SECONDS = 120, 0.1
_PHASES_BETWEEN_STEPS = "other", "learning", "inference", "ipc", "render", STARTUP


def build_timeline(run: RunThreads, monitor: UsageMonitor) -> list[dict[str, Any]]:
    """Cut the run into equal columns, with times counted from the first step."""
    seconds = run.end - run.start
    if seconds <= 0:
        return []
    count = max(1, min(_MAX_COLUMNS, math.floor(seconds / _MIN_COLUMN_SECONDS)))
    width = seconds / count
    return [_column(run, monitor, run.start + index * width, width) for index in range(count)]


def find_stalls(run: RunThreads) -> dict[str, Any]:
    """Return the trainer's long waits for a step, or its busiest worker's if it steps no env."""
    stepper = run.trainer
    if not stepper.record.step_calls and run.workers:
        stepper = max(run.workers, key=lambda thread: thread.record.steps)
    count, seconds, longest = stepper.record.stall_count, stepper.record.stalled_seconds, []
    for _, span in sorted(stepper.record.longest_stalls, reverse=True):
        phase = _phase_of_stall(span, stepper, run.trainer)
        if phase == STARTUP or span.start >= run.end - 1e-3:  # It is not part of the run.
            count, seconds = count - 1, seconds - span.seconds
        else:
            start = span.start - run.start
            longest.append({"start": start, "seconds": span.seconds, "phase": phase})
    return {"count": count, "seconds": max(0.0, seconds), "longest": longest}


def _column(run: RunThreads, monitor: UsageMonitor, start: float, seconds: float) -> dict[str, Any]:
    end = start + seconds
    phases, usage = _phase_seconds(run.trainer, start, end), monitor.between(start, end)
    steps = sum(
        thread.record.steps_over_time.between(start, end).get("steps", 0.0)
        for thread in run.step_counters
    )
    return {
        "start": start - run.start,
        "seconds": seconds,
        "steps_per_second": steps / seconds,
        "shares": {phase: each / (sum(phases.values()) or 1) for phase, each in phases.items()},
        "busy_cores": usage.busy_cores if monitor.has_data else None,
        "gpu_busy": usage.gpu_busy,
    }


def _phase_of_stall(span: SectionSpan, stepper: ThreadProfile, trainer: ThreadProfile) -> str:
    phases = _phase_seconds(trainer, span.start, span.end)
    if span.section != counters.SCRIPT and phases[STARTUP] <= sum(phases.values()) / 2:
        return "ipc" if stepper.is_proxy else SECTION_PHASES[span.section]
    return max(_PHASES_BETWEEN_STEPS, key=lambda phase: phases[phase])


def _phase_seconds(thread: ThreadProfile, start: float, end: float) -> dict[str, float]:
    phases = dict.fromkeys((*PHASES, STARTUP), 0.0)
    for state, seconds in thread.record.states_over_time.between(start, end).items():
        phases[thread.classifier.classify(state).phase] += seconds
    return phases
