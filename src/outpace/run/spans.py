"""Record when the latest rollouts, updates and checkpoints began and ended, for `trace.json`."""

from __future__ import annotations

from itertools import count

import numpy as np

from outpace.run.phases import COLLECTION_PHASES
from outpace.utils.trace import Trace

_CAPACITY = 4000
_TRACKS = {
    "rollout": "collecting",
    "evaluation": "collecting",
    "update": "learning",
    "checkpoint": "learning",
}
_NAMES, _DETAILS = tuple(_TRACKS), ("steps", *COLLECTION_PHASES)


class Spans:
    """A ring buffer of timed spans. Two threads may add to it."""

    def __init__(self) -> None:
        self._table = np.full((_CAPACITY, 3 + len(_DETAILS)), np.nan)
        self._counter = count()

    def add(self, name: str, start: float, end: float, **details: float) -> None:
        row = _NAMES.index(name), start, end, *(details.get(key, np.nan) for key in _DETAILS)
        self._table[next(self._counter) % _CAPACITY] = row

    def trace(self) -> Trace:
        trace = Trace()
        trace.name_process(1, "trainer")
        is_filled = self._table[:, 2] > self._table[:, 1]
        for kind, start, end, *values in self._table[is_filled].tolist():
            name = _NAMES[int(kind)]
            details = {k: x for k, x in zip(_DETAILS, values, strict=True) if not np.isnan(x)}
            trace.slice(1, _TRACKS[name], name, start, end, **details)
            if name == "rollout":  # Its phases alternate at every step, too fast to draw.
                shares = {
                    phase: details.get(phase, 0.0) / (end - start) for phase in COLLECTION_PHASES
                }
                trace.count(1, "share of collecting", start, shares)
        return trace
