"""When a run stops, and what changes as it goes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import perf_counter

from outpace.config.schema import Config, Settings
from outpace.run.progress import WINDOW, Progress

_UPDATES_BEFORE_DOUBLING = 32
_STEPS_AT_FULL_RATE = 250_000


@dataclass(frozen=True)
class Budget:
    """Limits on the run's totals."""

    steps: float
    seconds: float
    until_return: float

    @classmethod
    def of(cls, settings: Settings, progress: Progress) -> Budget:
        """Time is the run's whole budget when there are no steps, and else one session's."""
        steps, time, until_return = settings.steps, settings.time, settings.until_return
        seconds = (time or math.inf) + (progress.seconds if steps else 0)
        return cls(steps or math.inf, seconds, math.inf if until_return is None else until_return)

    def has_return(self, progress: Progress) -> bool:
        # Of many copies, the first episodes to end are only the shortest ones.
        enough = max(WINDOW, 3 * progress.plan.get("envs", 0))
        return progress.episodes >= enough and (progress.mean_return or 0) >= self.until_return

    def spent(self, progress: Progress) -> str | None:
        if self.has_return(progress):
            return "return"
        if progress.steps >= self.steps:
            return "steps"
        return "time" if progress.seconds >= self.seconds else None

    def rate_scale(self, config: Config, progress: Progress) -> float:
        if config.lr_schedule == "constant":
            return 1.0
        if config.steps:
            return 1 - progress.steps / self.steps
        if config.deterministic or not config.time:  # The first takes nothing from a clock.
            # With no end to aim at it must still fall, or a policy that has grown sure of itself
            # takes ever larger steps, and unlearns.
            return math.sqrt(_STEPS_AT_FULL_RATE / max(progress.steps, _STEPS_AT_FULL_RATE))
        return 1 - progress.seconds / self.seconds


class Every:
    """Says when something that is done every so many steps, or seconds, is due."""

    def __init__(self, interval: int | str, steps: int) -> None:
        self._interval = interval
        self.mark(steps)

    def mark(self, steps: int) -> None:
        self.steps, self._time = steps, perf_counter()

    def is_due(self, steps: int) -> bool:
        if isinstance(self._interval, int):
            return steps // self._interval > self.steps // self._interval
        return perf_counter() - self._time >= float(self._interval.removesuffix("s"))


def rollout_steps(config: Config, steps_done: int) -> int:
    """Small at first, when each update gains much; larger later, when noise is the limit."""
    steps = config.first_rollout_steps
    while steps * 2 * _UPDATES_BEFORE_DOUBLING <= steps_done:
        steps *= 2
    return min(steps, config.rollout_steps)
