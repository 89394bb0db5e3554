"""Find where an env spends its time, by sampling its stack from another thread.

Tracing every call would slow Python code far more than compiled code, and give wrong shares.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections import defaultdict
from time import perf_counter
from types import FrameType
from typing import Any, Callable

import numpy as np

from outpace_worker.errors import OWN_FILES
from outpace_worker.profiler.libraries import CAPPING, LIBRARIES, OWN_FUNCTIONS, RENDERING, SLEEPING
from outpace_worker.profiler.lines import calls_at, is_standard, line_to_change, text_of
from outpace_worker.profiler.sampler import QUICK_SWITCH

_INTERVAL = 1e-3
_MAX_FUNCTIONS = 8
_NUMPY = os.path.join(os.path.dirname(np.__file__), "")


def profiled(run: Callable[[], Any]) -> dict[str, Any]:
    """Return the env's hottest functions, and the shares of a step spent rendering and sleeping."""
    samples, stop, thread_id = _StackSamples(), threading.Event(), threading.get_ident()

    def sample() -> None:
        last = perf_counter()
        while not stop.wait(_INTERVAL):
            frame, now = sys._current_frames()[thread_id], perf_counter()
            samples.add(frame, now - last)  # Compiled code may have held the GIL for a long time.
            last = now

    interval, sampler = sys.getswitchinterval(), threading.Thread(target=sample, daemon=True)
    sys.setswitchinterval(QUICK_SWITCH)
    sampler.start()
    try:
        run()
    finally:
        stop.set()
        sampler.join()
        sys.setswitchinterval(interval)
    return samples.summary()


class _StackSamples:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, int], dict[int, float]] = {}
        self._overheads: dict[str, dict[str, float]] = {"rendering": {}, "sleeping": {}}
        self._step_seconds = 0.0
        self._renders, self._sleeps = _call_pattern(RENDERING), _call_pattern(SLEEPING, CAPPING)

    def add(self, innermost: FrameType, seconds: float) -> None:
        frames, is_reset = _env_frames(innermost)
        if not frames:
            return
        described = [
            (f.f_globals.get("__name__") or "", f.f_code.co_filename, f.f_code.co_name)
            for f in frames
        ]
        charged = frames[line_to_change(described)]
        code, line = charged.f_code, _line_of(charged)
        function = code.co_name, code.co_filename, code.co_firstlineno
        self._lines.setdefault(function, defaultdict(float))[line] += seconds
        if is_reset:
            return
        self._step_seconds += seconds
        # The caller of the first function that renders is the place to change.
        renders = [
            f for f in frames if any(self._renders.match(call) for call in _calls_at(f))
        ] or [a for a, b in zip(frames, frames[1:]) if self._renders.match(b.f_code.co_name)]
        if renders:
            self._add_overhead("rendering", renders[0], seconds)
        elif any(self._sleeps.match(call) for call in _calls_at(frames[-1])):
            self._add_overhead("sleeping", charged, seconds)

    def summary(self) -> dict[str, Any]:
        totals = {function: sum(lines.values()) for function, lines in self._lines.items()}
        summary: dict[str, Any] = {"functions": []}
        for function in sorted(totals, key=totals.__getitem__, reverse=True)[:_MAX_FUNCTIONS]:
            lines, share = self._lines[function], totals[function] / sum(totals.values())
            line = max(lines, key=lines.__getitem__)
            summary["functions"].append(
                {"function": function[0], "file": function[1], "line": line, "share": share}
            )
        for name, locations in self._overheads.items():
            share = sum(locations.values()) / (self._step_seconds or 1.0)
            summary[name] = share, max(locations, key=locations.__getitem__, default="")
        return summary

    def _add_overhead(self, name: str, frame: FrameType, seconds: float) -> None:
        location, locations = f"{frame.f_code.co_filename}:{_line_of(frame)}", self._overheads[name]
        locations[location] = locations.get(location, 0.0) + seconds


def _call_pattern(*activities: str) -> re.Pattern[str]:
    """Return a pattern for the dotted call names that the profiler lists for these activities."""
    own = [rf"(.*\.)?({OWN_FUNCTIONS[each]})" for each in activities if each in OWN_FUNCTIONS]
    loaded = [library.calls for library in LIBRARIES if library.modules in sys.modules]
    calls = [names[each] for names in loaded for each in activities if each in names]
    return re.compile("|".join(f"({pattern})$" for pattern in own + calls))


def _env_frames(innermost: FrameType) -> tuple[list[FrameType], bool]:
    """Return the env's frames, outermost first, and whether it is resetting.

    Time in NumPy and the standard library is counted for the caller.
    """
    frames: list[FrameType] = []
    frame: FrameType | None = innermost
    is_reset = False
    while frame is not None and frame.f_code is not profiled.__code__:
        file = frame.f_code.co_filename
        if file.startswith(OWN_FILES):
            is_reset |= frame.f_code.co_name in ("begin", "_reset")
        elif not (file.startswith(_NUMPY) or is_standard(file)):
            frames.append(frame)
        frame = frame.f_back
    return (frames[::-1] if frame else []), is_reset


def _line_of(frame: FrameType) -> int:
    """From Python 3.10 some instructions, such as a loop's jump back, are on no line."""
    return frame.f_lineno or frame.f_code.co_firstlineno


def _calls_at(frame: FrameType) -> list[str]:
    """Return the names that the frame's current line calls."""
    location = frame.f_code.co_filename, _line_of(frame)
    # A notebook cell has no source file, so use the code object's names.
    if not text_of(*location):
        return [name for name in frame.f_code.co_names if name == "sleep"]
    return calls_at(*location)
