"""What a trial is, what it came to, and how trials are judged against each other."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A trial's role. The first three are the search.
FIRST, DEFAULTS, SEARCH, REPEAT, CONFIRMATION = (
    *("first", "defaults", "search"),
    *("repeat", "confirmation"),
)
# How it ended, beside a run's own reasons. One that was cut says nothing of its settings.
PRUNED, FAILED, CUT = "pruned", "error", "cut"

_LEADERS = 5
_MARKS = (0.25, 0.35, 0.45, 0.55, 0.65, 0.8)  # Shares of a trial's time at which it is judged.
_PROGRESS = 0.02, 0.9  # The least and the most that a trial short of its target is credited with.


@dataclass(frozen=True)
class Outcome:
    stopped_by: str
    error: str = ""
    seconds: float = 0.0  # Of training,
    wall_seconds: float = 0.0  # and with its start.
    steps: int = 0
    mean_return: float | None = None
    curve: list[list[float]] = field(default_factory=list)  # Seconds, and the mean return then.
    device: str = "cpu"
    cores: float | None = None  # That it kept busy, if that was measured,
    bytes: int = 0  # and its memory.


@dataclass
class Trial:
    number: int
    role: str
    of: int  # The number of the trial that first had these settings.
    settings: dict[str, Any]  # Those that are searched.
    seed: int
    budget: float  # The study's, when it began.
    outcome: Outcome | None = None  # While it runs.

    @property
    def name(self) -> str:
        kind = {SEARCH: "", FIRST: "-first", DEFAULTS: "-defaults"}.get(self.role)
        return f"{self.number:03}{f'-{self.role}-of-{self.of:03}' if kind is None else kind}"

    @property
    def counts(self) -> bool:
        return self.outcome is not None and self.outcome.stopped_by != CUT


class Bar(NamedTuple):
    """What a trial must clear to go on."""

    most_seconds: float
    marks: tuple[tuple[float, float], ...] = ()  # Seconds, and the return to have reached by then.


@dataclass(frozen=True)
class Aim:
    """To reach the `target` soonest, or with none, the most return in a trial's time."""

    target: float | None
    trial_seconds: float

    def is_whole(self, outcome: Outcome | None) -> bool:
        if outcome is None or outcome.stopped_by in (PRUNED, FAILED, CUT):
            return False
        return self.target is None or outcome.stopped_by == "return"

    def score(self, outcome: Outcome | None) -> float:
        """More is better. Times count by their ratios."""
        if outcome is None or outcome.stopped_by in (FAILED, CUT):
            return -math.inf
        if self.target is None:
            return -math.inf if outcome.mean_return is None else outcome.mean_return
        if self.is_whole(outcome):
            return -math.log(outcome.seconds)
        # The time that it would have needed at its pace, which tells near misses from far ones.
        lowest = min((earned for _, earned in outcome.curve), default=self.target)
        gained = (outcome.mean_return or 0.0) - lowest
        progress = gained / (self.target - lowest) if lowest < self.target else 0.0
        seconds = outcome.seconds if outcome.stopped_by == PRUNED else self.trial_seconds
        return -math.log(seconds / min(max(progress, _PROGRESS[0]), _PROGRESS[1]))

    def bar(self, outcomes: list[Outcome]) -> Bar:
        """A trial is hopeless when it is well behind every one of the best so far."""
        leaders = sorted(filter(self.is_whole, outcomes), key=self.score)[-_LEADERS:]
        if not leaders:
            return self.limit(math.inf)
        slack = 1 + 2 / len(leaders)  # How many times as long it may take as they did.
        most = min(self.trial_seconds, slack * max(leader.seconds for leader in leaders))
        marks = tuple(
            (share * most, min(_return_at(each, share * most / slack) for each in leaders))
            for share in _MARKS
        )
        return self.limit(most)._replace(marks=marks)

    def limit(self, seconds: float) -> Bar:
        """With no target, a trial's own `time` ends it."""
        return Bar(math.inf if self.target is None else min(seconds, self.trial_seconds))


def _return_at(outcome: Outcome, seconds: float) -> float:
    earlier = bisect_right(outcome.curve, seconds, key=lambda point: point[0])
    return outcome.curve[earlier - 1][1] if earlier else -math.inf
