"""Detect when the stored dtype would round different observed values to the same value."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.errors import EnvError

_MIN_LEVELS = 8
_SUBTRACT = "Subtract a constant, to bring them near zero."
PATIENCE = 32  # The observations to tolerate, because an episode may begin dark or nearly still.


class RoundingCheck:
    """Tracks the range of each channel of a field, and raises if rounding leaves too few levels."""

    def __init__(self, name: str, fix: str = _SUBTRACT, patience: int = PATIENCE) -> None:
        self._name, self._fix, self._patience = name, fix, patience
        self._low: Any = None
        self._high: Any = None
        self._was_rounded: Any = False
        self._is_safe = False

    def see(self, exact: Any, stored: Any, scale: float = 1) -> None:
        """Both arrays have a row for each channel. `stored` is `exact` times `scale`, rounded."""
        if self._is_safe:
            return
        low, high = exact.min(axis=1), exact.max(axis=1)
        if self._low is not None:
            low, high = np.minimum(low, self._low), np.maximum(high, self._high)
        self._low, self._high = low, high
        self._was_rounded = self._was_rounded | (stored.astype(exact.dtype) != exact).any(axis=1)
        size = np.maximum(abs(low), abs(high)).astype(np.float64)
        step = np.spacing(size.astype(stored.dtype)) if stored.dtype.kind == "f" else 1
        # Subtract before converting, so that integers stay exact.
        spread = abs((high - low).astype(np.float64))
        self._is_safe = bool((spread >= _MIN_LEVELS * step).all())
        has_varied = spread > np.minimum(1e-5 * size, 1e-2)  # By more than floating-point noise.
        is_lost = has_varied & self._was_rounded & (spread * scale < _MIN_LEVELS * step)
        for channel in np.flatnonzero(is_lost)[:1]:
            self._patience -= 1
            if self._patience < 0:
                raise EnvError(
                    f"{self._name} has values from {low[channel]} to {high[channel]}, and as "
                    f"{stored.dtype} most of them would be equal. {self._fix}"
                )
