"""Find where an env's time goes, by looking at its stack from another thread.

To trace every call would slow Python code far more than compiled code, and give wrong shares.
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
from outpace_worker.profiler.lines import calls_at, is_standard, text_of
from outpace_worker.profiler.sampler import QUICK_SWITCH

_INTERVAL = 1e-3
_MOST_FUNCTIONS = 8
_NUMPY = os.path.join(os.path.dirname(np.__file__), "")


def profiled(play: Callable[[], Any]) -> dict[str, Any]:
    """The env's hottest functions, and the shares of a step that render and that sleep."""
    tally, stop, player = _Tally(), threading.Event(), threading.get_ident()

    def look() -> None:
        last = perf_counter()
        while not stop.wait(_INTERVAL):
            frame, now = sys._current_frames()[player], perf_counter()
            tally.add(frame, now - last)  # Compiled code may have kept us out for long.
            last = now

    interval, looker = sys.getswitchinterval(), threading.Thread(target=look, daemon=True)
    sys.setswitchinterval(QUICK_SWITCH)
    looker.start()
    try:
        play()
    finally:
        stop.set()
        looker.join()
        sys.setswitchinterval(interval)
    return tally.summary()


class _Tally:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, int], dict[int, float]] = {}
        self._wastes: dict[str, dict[str, float]] = {"rendering": {}, "sleeping": {}}
        self._stepping = 0.0
        self._renders, self._sleeps = _known_as(RENDERING), _known_as(SLEEPING, CAPPING)

    def add(self, innermost: FrameType, seconds: float) -> None:
        frames, is_reset = _envs_frames(innermost)
        if not frames:
            return
        code, line = frames[-1].f_code, _line_of(frames[-1])
        function = code.co_name, code.co_filename, code.co_firstlineno
        self._lines.setdefault(function, defaultdict(float))[line] += seconds
        if is_reset:
            return
        self._stepping += seconds
        # The caller of the first function that renders is the place to change.
        renders = [
            f for f in frames if any(self._renders.match(call) for call in _calls_at(f))
        ] or [a for a, b in zip(frames, frames[1:]) if self._renders.match(b.f_code.co_name)]
        if renders:
            self._waste("rendering", renders[0], seconds)
        elif any(self._sleeps.match(call) for call in _calls_at(frames[-1])):
            self._waste("sleeping", frames[-1], seconds)

    def summary(self) -> dict[str, Any]:
        totals = {function: sum(lines.values()) for function, lines in self._lines.items()}
        found: dict[str, Any] = {"functions": []}
        for function in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_FUNCTIONS]:
            lines, share = self._lines[function], totals[function] / sum(totals.values())
            line = max(lines, key=lines.__getitem__)
            found["functions"].append(
                {"function": function[0], "file": function[1], "line": line, "share": share}
            )
        for name, places in self._wastes.items():
            share = sum(places.values()) / (self._stepping or 1.0)
            found[name] = share, max(places, key=places.__getitem__, default="")
        return found

    def _waste(self, name: str, frame: FrameType, seconds: float) -> None:
        place, places = f"{frame.f_code.co_filename}:{_line_of(frame)}", self._wastes[name]
        places[place] = places.get(place, 0.0) + seconds


def _known_as(*activities: str) -> re.Pattern[str]:
    """What the profiler's table has for these, as a call's dotted name."""
    own = [rf"(.*\.)?({OWN_FUNCTIONS[each]})" for each in activities if each in OWN_FUNCTIONS]
    loaded = [library.calls for library in LIBRARIES if library.modules in sys.modules]
    calls = [names[each] for names in loaded for each in activities if each in names]
    return re.compile("|".join(f"({pattern})$" for pattern in own + calls))


def _envs_frames(innermost: FrameType) -> tuple[list[FrameType], bool]:
    """The outermost first, and whether they reset. NumPy's time and the like is its caller's."""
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
    """The names that the frame's current line calls."""
    place = frame.f_code.co_filename, _line_of(frame)
    if not text_of(*place):  # A notebook's cell has no file here, so go by the function's names.
        return [name for name in frame.f_code.co_names if name == "sleep"]
    return calls_at(*place)
