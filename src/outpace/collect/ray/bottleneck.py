"""Whether the learner or the simulators limit a run on a cluster, and what more actors would do."""

from __future__ import annotations

import math
from typing import Any

from outpace.collect.ray.actor_pool import ActorTotals
from outpace.collect.ray.supervisor import RaySupervisor


class Bottleneck:
    """It sees each row of metrics. `least_ratio` is the fewest gradient steps for each step."""

    def __init__(
        self, supervisor: RaySupervisor, tally: ActorTotals, overlap: bool, least_ratio: float
    ) -> None:
        self.figures: dict[str, Any] | None = None
        self._supervisor, self._tally = supervisor, tally
        self._overlap, self._least_ratio = overlap, least_ratio
        self._steps: int | None = None
        self._learnt_steps, self._learning_seconds = 0, 0.0

    def see(self, row: dict[str, Any]) -> None:
        before, self._steps = self._steps, row["steps"]
        # Off policy an update fills the time that there is, and only the least of it is a must.
        ratio = row.get("update_ratio", self._least_ratio)
        if before is not None and "learning_rate" in row and ratio:
            self._learnt_steps += row["steps"] - before
            self._learning_seconds += row["update_seconds"] * self._least_ratio / ratio
        tally, posts = self._tally, self._supervisor.up
        if not (self._learnt_steps and posts):
            return
        costs = self._learning_seconds / self._learnt_steps, tally.own_seconds / tally.steps
        learner = 1 / (max(costs) if self._overlap else sum(costs))
        an_actor = tally.steps / tally.actors_seconds
        more = max(0, math.ceil(learner / an_actor) - len(posts))
        self.figures = {
            "nodes": len({post.node for post in posts}),
            "actors": len(posts),
            "envs": sum(len(post.instances) for post in posts),
            "limit": "simulators" if more else "learner",
            "simulators_steps_per_second": an_actor * len(posts),
            "learner_steps_per_second": learner,
            "more_actors": more,
        }
