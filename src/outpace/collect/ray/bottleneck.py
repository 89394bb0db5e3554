"""Whether the learner, the simulators or the network limit a run, and what more actors would do."""

from __future__ import annotations

import math
from typing import Any

from outpace.collect.ray.host import RayHost

_MIN_BUSY_SHARE = 0.5  # Of the time that actors are waited for. The rest goes to round trips.


class Bottleneck:
    def __init__(self, host: RayHost, overlap: bool, min_update_ratio: float) -> None:
        self._host, self._overlap, self._min_update_ratio = host, overlap, min_update_ratio
        self._last_steps: int | None = None
        self._learnt_steps = 0
        self._learning_seconds = 0.0

    def update(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Take a row of metrics. Returns the summary's `cluster`, once there is enough to tell."""
        steps_before, self._last_steps = self._last_steps, row["steps"]
        # An off-policy update fills all idle time. Only its minimum limits the speed.
        ratio = row.get("update_ratio", self._min_update_ratio)
        if steps_before is not None and "learning_rate" in row and ratio:
            self._learnt_steps += row["steps"] - steps_before
            self._learning_seconds += row["update_seconds"] * self._min_update_ratio / ratio
        totals, actors = self._host.totals, self._host.running_actors()
        if not (self._learnt_steps and actors):
            return None
        costs = self._learning_seconds / self._learnt_steps, totals.trainer_seconds / totals.steps
        learner_rate = 1 / (max(costs) if self._overlap else sum(costs))
        actor_rate = totals.steps / totals.actor_seconds
        more_actors = max(0, math.ceil(learner_rate / actor_rate) - len(actors))
        limit = "simulators" if more_actors else "learner"
        # A trainer that is busy learning hardly waits, so a slow learner is not taken for this.
        busy_share = totals.actor_seconds / max(totals.awaited_seconds, totals.actor_seconds)
        if busy_share < _MIN_BUSY_SHARE and busy_share * actor_rate * len(actors) < learner_rate:
            limit, more_actors = "network", 0
        return {
            "nodes": len({node for node, _ in actors}),
            "actors": len(actors),
            "envs": sum(len(instances) for _, instances in actors),
            "limit": limit,
            "simulators_steps_per_second": actor_rate * len(actors),
            "learner_steps_per_second": learner_rate,
            "more_actors": more_actors,
        }
