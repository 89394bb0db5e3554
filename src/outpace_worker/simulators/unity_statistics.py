"""Turn the values that a scene's `StatsRecorder` sends into an `info` for each episode."""

from __future__ import annotations

from typing import Any, Mapping


class UnityStatistics:
    """Aggregates each key by the method that the scene chose. A histogram gives its mean."""

    def __init__(self) -> None:
        self._means: dict[str, tuple[float, int]] = {}  # The total and the count.
        self._sums: dict[str, float] = {}
        self._latest: dict[str, float] = {}

    def add(self, received: Mapping[str, list[tuple[float, Any]]]) -> None:
        for key, values in received.items():
            for value, method in values:
                if method.name == "SUM":
                    self._sums[key] = self._sums.get(key, 0.0) + value
                elif method.name == "MOST_RECENT":
                    self._latest[key] = value
                else:
                    total, count = self._means.get(key, (0.0, 0))
                    self._means[key] = total + value, count + 1

    def take(self, episodes: int) -> dict[str, float]:
        """Return the info for each of the episodes that have just ended.

        Unity does not say which agent sent a value, so each sum is divided evenly among them.
        """
        info = {key: total / count for key, (total, count) in self._means.items()}
        info.update({key: total / episodes for key, total in self._sums.items()}, **self._latest)
        self.clear()
        return info

    def clear(self) -> None:
        """Drop the means, set the sums to zero, and keep the most recent values."""
        self._means, self._sums = {}, dict.fromkeys(self._sums, 0.0)
