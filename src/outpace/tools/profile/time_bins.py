"""Amounts over time, in memory that does not grow with the length of the run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_MAX_BINS = 512
_FIRST_WIDTH, _MIN_SECONDS = 0.02, 1e-6


class TimeBins(Generic[Key]):
    """A histogram over time, whose bins double in width whenever there would be too many."""

    def __init__(self) -> None:
        self.width = _FIRST_WIDTH
        self.bins: dict[int, dict[Key, float]] = {}
        self._first, self._last = math.inf, 0.0

    def add(self, start: float, end: float, amounts: Mapping[Key, float]) -> None:
        """Spread each amount evenly over the time from `start` to `end`."""
        start = min(start, end - _MIN_SECONDS)
        self._first, self._last = min(self._first, start), max(self._last, end)
        while end > _MAX_BINS * self.width:
            self._widen()
        for index, overlap, _ in self._overlaps(start, end):
            totals = self.bins.setdefault(index, defaultdict(float))
            for key, amount in amounts.items():
                totals[key] += amount * overlap / (end - start)

    def between(self, start: float, end: float) -> dict[Key, float]:
        """Return the total of each amount in a period."""
        totals: dict[Key, float] = defaultdict(float)
        for index, overlap, width in self._overlaps(start, end):
            for key, amount in self.bins.get(index, {}).items():
                totals[key] += amount * overlap / width
        return totals

    def _overlaps(self, start: float, end: float) -> Iterator[tuple[int, float, float]]:
        """Yield each bin's index, its seconds in the period, and its width.

        The first and last bins are only as wide as their data, so that rates do not dip there.
        """
        start, end = max(start, self._first), min(end, self._last)
        if start >= end:
            return
        for index in range(int(start // self.width), int(end // self.width) + 1):
            low = max(index * self.width, self._first)
            high = min((index + 1) * self.width, self._last)
            if (overlap := min(end, high) - max(start, low)) > 0:
                yield index, overlap, high - low

    def _widen(self) -> None:
        wider: dict[int, dict[Key, float]] = {}
        for index, amounts in self.bins.items():
            totals = wider.setdefault(index // 2, defaultdict(float))
            for key, amount in amounts.items():
                totals[key] += amount
        self.bins, self.width = wider, 2 * self.width
