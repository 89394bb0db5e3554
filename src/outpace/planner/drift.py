"""Notice when training runs far below the prediction, and say which part changed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from outpace.planner.explain import LIMITS
from outpace.planner.predict import Prediction
from outpace.utils.format import duration, rate
from outpace.utils.jit import compilations

_FAR_BELOW = 0.5
_LIGHT_CLONING = 0.01
_WINDOW_SECONDS, _WINDOW_UPDATES = 5.0, 2
_PARTS = LIMITS | {"other": "logging, saving and the callback"}

log = logging.getLogger("outpace")


class Drift:
    """Give `check` each row of metrics. It warns once for each part of the loop."""

    def __init__(self, prediction: Prediction, on_drift: Callable[[], None]) -> None:
        self._prediction, self._on_drift = prediction, on_drift
        self._reported: set[str] = set()
        self._rows: list[Mapping[str, Any]] = []
        self._compiled = compilations.count

    def check(self, row: Mapping[str, Any]) -> None:
        # A stall's remedy can need a new kernel, and nothing has predicted the cost of cloning.
        if self._compiled != compilations.count or row.get("imitation_weight", 0) > _LIGHT_CLONING:
            self._compiled, self._rows = compilations.count, []
        self._rows.append(row)
        first = self._rows[0]  # It only marks where the window begins.
        seconds, steps = (row[key] - first[key] for key in ("seconds", "steps"))
        if seconds < _WINDOW_SECONDS or len(self._rows) <= _WINDOW_UPDATES:
            return
        later, self._rows = self._rows[1:], [row]
        if steps / seconds >= _FAR_BELOW * self._prediction.rate:
            return
        expected = self._prediction.phases | {"other": 0.0}
        found = {
            part: sum(each[f"{part}_seconds"] for each in later) / steps
            for part in self._prediction.phases
        }
        found["other"] = seconds / steps - sum(found.values())
        part = max(found, key=lambda name: found[name] - expected[name])
        if part not in self._reported:
            self._reported.add(part)
            self._on_drift()
            cause = " Workers were restarted." if row["restarts"] > first["restarts"] else ""
            log.warning(
                "Training runs at %s steps/s, far below the predicted %s. The part that changed "
                "is %s: %s for each step, where %s was expected.%s",
                *(rate(steps / seconds), rate(self._prediction.rate), _PARTS[part]),
                *(duration(found[part]), duration(expected[part]), cause),
            )
