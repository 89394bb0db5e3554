"""The end of a profiled run as a trace: for each thread, its env calls and its sampled stacks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from outpace.tools.profile.classify import SECTION_PHASES
from outpace.tools.profile.roles import Cast, Role
from outpace.utils.trace import Trace
from outpace_worker.profiler.lines import is_standard

_DEEPEST = 12

_Look = tuple[float, float, list[tuple[str, str]]]  # A start, an end, and names with their files.


def trace_of(cast: Cast, timeline: list[dict[str, Any]]) -> Trace:
    trace, trainer = Trace(), cast.trainer.track.pid
    shown = [r for r in cast.everyone if r is cast.trainer or r in cast.workers or r.judge.learns]
    for pid in {role.track.pid for role in shown}:
        trace.name_process(pid, "trainer" if pid == trainer else "worker")
    for role in shown:
        track = role.track
        thread = "main" if track.is_main_thread else f"thread {track.thread}"
        for span in track.spans:
            if span.section:
                name, end = SECTION_PHASES[span.section], span.start + span.seconds
                trace.slice(track.pid, f"{thread}: env calls over 1 ms", name, span.start, end)
        for (name, file), start, end in _slices(_looks(role), 0):
            trace.slice(track.pid, f"{thread}: samples", name, start, end, file=file)
    for column in timeline:
        for key in ("steps_per_second", "busy_cores", "gpu_busy"):
            if column[key] is not None:
                trace.count(trainer, key, cast.begin + column["start"], {"mean": column[key]})
    return trace


def _looks(role: Role) -> list[_Look]:
    looks: list[_Look] = []
    for sample in role.track.recent:
        frames = [(site[2], site[1]) for site in sample.sight.stack if not is_standard(site[1])]
        start = max(sample.end - sample.seconds, looks[-1][1] if looks else 0.0)
        looks.append(
            (start, sample.end, [(role.judge(sample.sight).phase, ""), *frames[:_DEEPEST]])
        )
    return looks


def _slices(looks: list[_Look], depth: int) -> Iterator[tuple[tuple[str, str], float, float]]:
    """Neighbours that agree to this depth are one slice."""
    for name, group in groupby(looks, lambda look: look[2][depth : depth + 1]):
        if name:
            run = list(group)
            yield name[0], run[0][0], run[-1][1]
            yield from _slices(run, depth + 1)
