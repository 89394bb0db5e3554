"""A learning curve in little space, and the tests of whether it rises.

A curve is a list of blocks `[steps, count, mean, variance]`, each for the values that came up to
that step. The blocks grow with the run, so a curve has a few dozen at any length.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Curve = list[list[float]]

_FIRST_BLOCK, _BLOCK_GROWTH = 1024, 1.1
_RECENT, _EARLIER = 0.75, 0.5  # The windows begin at these shares of the steps so far.
_MIN_VALUES = 4  # In a window.
_RISING_ERRORS, _CLEAR_ERRORS = 2.0, 3.0  # In standard errors of a difference.
_MIN_RISE = 0.03  # A share of all that the curve has gained.
_SLOW_RISE = 0.25  # In standard deviations of single values.


class Sample(NamedTuple):
    size: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> Sample:
        if not values:
            return cls()
        mean = sum(values) / len(values)
        return cls(len(values), mean, sum((x - mean) ** 2 for x in values) / len(values))

    @classmethod
    def pooled(cls, samples: Iterable[Sample]) -> Sample:
        parts = [part for part in samples if part.size]
        if not (size := sum(part.size for part in parts)):
            return cls()
        mean = sum(part.size * part.mean for part in parts) / size
        squares = sum(part.size * (part.variance + (part.mean - mean) ** 2) for part in parts)
        return cls(size, mean, squares / size)

    def is_above(self, other: Sample, errors: float = _CLEAR_ERRORS) -> bool:
        """Whether the difference of the means is more than noise and rounding."""
        return self.mean - other.mean > errors * self.error(other) + 1e-9 * abs(other.mean)

    def error(self, other: Sample) -> float:
        """The standard error of the difference of the means."""
        # If a few episodes all got nothing, a rare success is still possible there.
        others_variance = max(other.variance, self.variance * min(1, _MIN_VALUES / other.size))
        return math.sqrt(self.variance / self.size + others_variance / other.size)


def add(curve: Curve, steps: int, values: Sequence[float]) -> bool:
    """Add the values that came up to `steps`. Return whether that completed a block."""
    if not curve or _is_complete(curve):
        curve.append([steps, *Sample()])
    curve[-1] = [steps, *Sample.pooled([Sample(*curve[-1][1:]), Sample.of(values)])]
    return _is_complete(curve)


def _is_complete(curve: Curve) -> bool:
    start = curve[-2][0] if len(curve) > 1 else 0
    return curve[-1][0] >= max(_FIRST_BLOCK + start, _BLOCK_GROWTH * start)


def recent(curve: Curve) -> Sample | None:
    """The last quarter of the run, or None if it has too few values."""
    return _window(curve, _RECENT, 1.0)


def parts_clearly_below(curve: Curve, level: Sample) -> list[Sample]:
    """Of each block and the first half. So many tests need a stricter threshold."""
    parts = *(Sample(*block[1:]) for block in curve), _window(curve, 0.0, _EARLIER) or Sample()
    return [p for p in parts if p.size >= _MIN_VALUES and level.is_above(p, _CLEAR_ERRORS + 1)]


def is_rising(curve: Curve) -> bool | None:
    """Compare the last quarter with the one before. None means that there are too few values."""
    now, before = _last_two_quarters(curve)
    if now is None or before is None:
        return None
    is_large = now.mean - before.mean > _MIN_RISE * _gain(curve, now)
    return is_large and now.is_above(before, _RISING_ERRORS)


def changes_little(curve: Curve) -> bool:
    """Whether the last quarter moved far less than its values differ. It may still be rising."""
    now, before = _last_two_quarters(curve)
    if now is None or before is None:
        return False
    return abs(now.mean - before.mean) < _SLOW_RISE * math.sqrt(now.variance)


def _last_two_quarters(curve: Curve) -> tuple[Sample | None, Sample | None]:
    return recent(curve), _window(curve, _EARLIER, _RECENT)


def _gain(curve: Curve, now: Sample) -> float:
    return now.mean - next(mean for _, size, mean, _ in curve if size)


def _window(curve: Curve, start: float, stop: float) -> Sample | None:
    steps = curve[-1][0] if curve else 0
    blocks = (Sample(*block[1:]) for block in curve if start * steps < block[0] <= stop * steps)
    sample = Sample.pooled(blocks)
    return sample if sample.size >= _MIN_VALUES else None
