"""When a session's latest rollouts, updates and checkpoints began and ended, for its trace."""

from __future__ import annotations

from itertools import count

import numpy as np

from outpace.run.phases import COLLECTION_PHASES
from outpace.utils.trace import Trace

_KEPT = 4000
_ROWS = {
    "rollout": "collecting",
    "evaluation": "collecting",
    "update": "learning",
    "checkpoint": "learning",
}
_NAMES, _DETAILS = tuple(_ROWS), ("steps", *COLLECTION_PHASES)


class Spans:
    """A ring, so memory is flat. Two threads may add to it."""

    def __init__(self) -> None:
        self._table = np.full((_KEPT, 3 + len(_DETAILS)), np.nan)
        self._numbers = count()

    def add(self, name: str, start: float, end: float, **details: float) -> None:
        row = _NAMES.index(name), start, end, *(details.get(key, np.nan) for key in _DETAILS)
        self._table[next(self._numbers) % _KEPT] = row

    def trace(self) -> Trace:
        trace = Trace()
        trace.name_process(1, "trainer")
        is_filled = self._table[:, 2] > self._table[:, 1]
        for kind, start, end, *values in self._table[is_filled].tolist():
            name = _NAMES[int(kind)]
            details = {k: x for k, x in zip(_DETAILS, values, strict=True) if not np.isnan(x)}
            trace.slice(1, _ROWS[name], name, start, end, **details)
            if name == "rollout":  # Its phases take turns at every step, too finely for slices.
                shares = {
                    phase: details.get(phase, 0.0) / (end - start) for phase in COLLECTION_PHASES
                }
                trace.count(1, "share of collecting", start, shares)
        return trace
