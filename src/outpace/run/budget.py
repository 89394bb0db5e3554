"""A run's limits, and the schedules that depend on its progress."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from time import perf_counter

from outpace.config.schema import Config, Settings
from outpace.run.progress import WINDOW, Progress

_UPDATES_BEFORE_DOUBLING = 32
_STEPS_AT_FULL_RATE = 250_000


@dataclass(frozen=True)
class Budget:
    """Limits on the run's totals over all sessions. An unset limit is infinite."""

    steps: float
    seconds: float
    until_return: float
    last_lessons: dict[str, int] = field(default_factory=dict)  # Only there does a return count.

    @classmethod
    def of(cls, settings: Settings, progress: Progress) -> Budget:
        seconds = settings.time or math.inf
        if settings.steps:  # Together with `steps`, `time` limits only this session.
            seconds += progress.seconds
        until_return = math.inf if settings.until_return is None else settings.until_return
        last_lessons = {name: len(own) - 1 for name, own in (settings.curriculum or {}).items()}
        return cls(settings.steps or math.inf, seconds, until_return, last_lessons)

    def has_return(self, progress: Progress) -> bool:
        """Return whether the run has reached `until_return`."""
        # With many env instances, the first episodes to end are only the shortest ones.
        enough = max(WINDOW, 3 * progress.plan.get("envs", 0))
        return progress.lessons == self.last_lessons and all(
            each.episodes >= enough
            and (each.mean_return or 0) >= self.until_return
            and not (self.last_lessons and len(each.lesson_returns) < WINDOW)
            for each in progress.policies.values() or [progress]
        )

    def spent(self, progress: Progress) -> str | None:
        """Return the name of the limit that the run has reached, if any."""
        if self.has_return(progress):
            return "return"
        if progress.steps >= self.steps:
            return "steps"
        return "time" if progress.seconds >= self.seconds else None

    def share_done(self, config: Config, progress: Progress) -> float:
        """Return the share of the budget that is spent, or 0 if the end is unknown."""
        if config.steps or config.deterministic:
            return progress.steps / self.steps
        return progress.seconds / self.seconds

    def rate_scale(self, config: Config, progress: Progress) -> float:
        """Return the factor by which the schedule multiplies the learning rate."""
        if config.lr_schedule == "constant":
            return 1.0
        if config.steps:
            return 1 - progress.steps / self.steps
        if config.deterministic or not config.time:
            # The end is unknown, or the run must not depend on a clock. The rate still has to
            # fall, or a low-entropy policy takes ever larger steps and collapses.
            return math.sqrt(_STEPS_AT_FULL_RATE / max(progress.steps, _STEPS_AT_FULL_RATE))
        return 1 - progress.seconds / self.seconds


class IntervalTimer:
    """A timer for periodic work. The interval is a number of steps, or seconds as in "60s"."""

    def __init__(self, interval: int | str, steps: int) -> None:
        self._interval = interval
        self.mark(steps)

    def mark(self, steps: int) -> None:
        """Record that the work was done at this step."""
        self.steps, self._time = steps, perf_counter()

    def is_due(self, steps: int) -> bool:
        if isinstance(self._interval, int):
            return steps // self._interval > self.steps // self._interval
        return perf_counter() - self._time >= float(self._interval.removesuffix("s"))


def rollout_steps(config: Config, steps_done: int) -> int:
    """Return the size of the next rollout. It grows from n to 2n steps when the run reaches 64n.

    Frequent updates help early in a run. Later, gradient noise limits learning.
    """
    steps = config.first_rollout_steps
    while steps * 2 * _UPDATES_BEFORE_DOUBLING <= steps_done:
        steps *= 2
    return min(steps, config.rollout_steps)
