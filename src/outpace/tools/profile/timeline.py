"""The run against time: phases, steps/s, use of the machine, and stalls."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Any

from outpace.tools.profile.classify import PHASES, SECTION_PHASES, STARTUP
from outpace.tools.profile.roles import Cast, Role
from outpace.tools.profile.samples import Span, Track
from outpace.tools.profile.usage import Reading
from outpace_worker.profiler import counters

_COLUMNS, _SHORTEST_COLUMN = 120, 0.1
_BETWEEN_STEPS = "other", "learning", "inference", "ipc", "render", STARTUP


def timeline_of(cast: Cast, readings: list[Reading]) -> list[dict[str, Any]]:
    """Equal slices of the run. Their times are from its first step."""
    seconds = cast.end - cast.begin
    count = max(1, min(_COLUMNS, math.floor(seconds / _SHORTEST_COLUMN)))
    columns = []
    for index in range(count if seconds > 0 else 0):
        start, end = (cast.begin + seconds * edge / count for edge in (index, index + 1))
        spent = _phases_between(cast.trainer, start, end)
        steps = sum(_steps_by(r.track, end) - _steps_by(r.track, start) for r in cast.counted)
        reading = next((r for r in readings if r.end >= (start + end) / 2), None)
        reading = reading or next(reversed(readings), None)
        columns.append(
            {
                "start": start - cast.begin,
                "seconds": end - start,
                "steps_per_second": steps / (end - start),
                "shares": {p: each / (sum(spent.values()) or 1) for p, each in spent.items()},
                "busy_cores": reading.cores if reading else None,
                "gpu_busy": reading.gpu if reading else None,
            }
        )
    return columns


def stalls_of(cast: Cast) -> dict[str, Any]:
    """Times when no step came, for 0.1 s and for five usual steps. They are the trainer's, or
    its busiest worker's if it steps no env itself."""
    pacer = max(
        [cast.trainer, *cast.workers],
        key=lambda r: (r is cast.trainer and r.track.calls > 0, r.track.steps),
    )
    track = pacer.track
    kept = [(span, _phase_of(span, pacer, cast.trainer)) for _, span in track.longest_stalls]
    apart = [span for span, phase in kept if phase == STARTUP or span.start >= cast.end - 1e-3]
    return {
        "count": track.stall_count - len(apart),
        "seconds": max(0.0, track.stalled_seconds - sum(span.seconds for span in apart)),
        "longest": [
            {"start": span.start - cast.begin, "seconds": span.seconds, "phase": phase}
            for span, phase in sorted(kept, key=lambda stall: -stall[0].seconds)
            if span not in apart
        ],
    }


def _phase_of(span: Span, pacer: Role, trainer: Role) -> str:
    spent = _phases_between(trainer, span.start, span.start + span.seconds)
    if span.section and spent[STARTUP] < sum(spent.values()) / 2:
        return "ipc" if pacer.relays else SECTION_PHASES[span.section]
    return max(_BETWEEN_STEPS, key=spent.__getitem__)


def _phases_between(role: Role, start: float, end: float) -> dict[str, float]:
    width, spent = role.track.bin_seconds, dict.fromkeys((*PHASES, STARTUP), 0.0)
    for number in range(int(start / width), int(end / width) + 1):
        part = (min(end, (number + 1) * width) - max(start, number * width)) / width
        for sight, seconds in role.track.bins.get(number, {}).items():
            spent[role.judge(sight).phase] += part * seconds
    return spent


def _steps_by(track: Track, time: float) -> float:
    points = [(track.time_of(counters.FIRST_STEP) or 0.0, 0.0), *track.progress]
    last = track.time_of(counters.SINCE) or math.inf  # It may have been read long after.
    after = bisect_left(points, time, key=lambda point: min(point[0], last))
    if after in (0, len(points)):
        return points[min(after, len(points) - 1)][1]
    (start, before), (end, steps) = points[after - 1], points[after]
    return before + (steps - before) * (time - start) / (min(end, last) - start)
