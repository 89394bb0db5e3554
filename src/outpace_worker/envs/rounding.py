"""Notice when a narrower type would round an observation's different values to the same one."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.errors import EnvError

_FEWEST_LEVELS = 8
PATIENCE = 32  # Observations. An episode may begin with a few that are dark, or hardly move.


class RoundingCheck:
    """Follows the range of each channel of a field, and raises if rounding leaves little of it."""

    def __init__(self, name: str, fix: str, patience: int = PATIENCE) -> None:
        self._name, self._fix, self._patience = name, fix, patience
        self._least: Any = None
        self._most: Any = None
        self._was_rounded: Any = False
        self._is_settled = False

    def see(self, given: Any, kept: Any, scale: float = 1) -> None:
        """Both have a row for each channel. `kept` is `given` times `scale`, rounded."""
        if self._is_settled:
            return
        least, most = given.min(axis=1), given.max(axis=1)
        if self._least is not None:
            least, most = np.minimum(least, self._least), np.maximum(most, self._most)
        self._least, self._most = least, most
        self._was_rounded = self._was_rounded | (kept.astype(given.dtype) != given).any(axis=1)
        size = np.maximum(abs(least), abs(most)).astype(np.float64)
        step = np.spacing(size.astype(kept.dtype)) if kept.dtype.kind == "f" else 1
        # Subtracted in their own type, where integers are exact.
        spread = abs((most - least).astype(np.float64))
        self._is_settled = bool((spread >= _FEWEST_LEVELS * step).all())
        has_varied = spread > np.minimum(1e-5 * size, 1e-2)  # By more than arithmetic's noise.
        is_lost = has_varied & self._was_rounded & (spread * scale < _FEWEST_LEVELS * step)
        for channel in np.flatnonzero(is_lost)[:1]:
            self._patience -= 1
            if self._patience < 0:
                raise EnvError(
                    f"{self._name} has values from {least[channel]} to {most[channel]}, and as "
                    f"{kept.dtype} most of them would be equal. {self._fix}"
                )
