"""How many actors a cluster has, and how each runs its env instances."""

from __future__ import annotations

from dataclasses import dataclass

FIXED, ADDS, SPLITS = "fixed", "adds", "splits"  # What a CPU that comes free is used for.


@dataclass(frozen=True)
class RayLayout:
    shares: list[range]  # Of the copies, for each actor at the start.
    growth: str
    most_instances: float
    is_inline: bool  # Whether an actor steps its copies itself.
    is_threaded: bool  # If not, whether they share a worker, with a thread each.
    is_one_env: bool

    def workers_for(self, instances: int) -> int:
        """Of one actor."""
        return 0 if self.is_inline else 1 if self.is_threaded or self.is_one_env else instances
