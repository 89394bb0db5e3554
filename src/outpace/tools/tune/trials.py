"""A trial, its outcome, and the objective by which outcomes are ranked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

# A trial's role.
FIRST = "first"
DEFAULTS = "defaults"
SEARCH = "search"
CONFIRMATION = "confirmation"

# Values of `stopped_by`, besides those of any run.
PRUNED = "pruned"
FAILED = "error"
INTERRUPTED = "cut"  # The study stopped first, so the outcome says nothing about the settings.

NOT_COMPARABLE = (
    "A search compares runs by one mean return, which says nothing about self-play or about "
    "several policies. Train with the defaults, or compare runs by hand."
)


class TrialProgress(NamedTuple):
    seconds: float
    mean_return: float | None


@dataclass(frozen=True)
class Outcome:
    stopped_by: str
    error: str = ""
    seconds: float = 0.0  # Training only.
    wall_seconds: float = 0.0  # Training and start-up.
    steps: int = 0
    mean_return: float | None = None
    device: str = "cpu"
    cores: float | None = None  # Busy cores, if they were measured.
    bytes: int = 0  # Peak memory, if it was measured.


@dataclass
class Trial:
    number: int
    role: str
    of: int  # The number of the trial that first had these settings.
    settings: dict[str, Any]  # Only the searched settings.
    seed: int
    outcome: Outcome | None = None  # None while the trial runs.

    @property
    def is_rerun(self) -> bool:
        return self.of != self.number

    @property
    def folder_name(self) -> str:
        if self.is_rerun:
            return f"{self.number:03}-{self.role}-of-{self.of:03}"
        return f"{self.number:03}" if self.role == SEARCH else f"{self.number:03}-{self.role}"

    @property
    def was_interrupted(self) -> bool:
        return self.outcome is not None and self.outcome.stopped_by == INTERRUPTED


@dataclass(frozen=True)
class Objective:
    """Reach the `target` return soonest, or with no target, get the most return in a trial."""

    target: float | None
    trial_seconds: float

    def is_complete(self, outcome: Outcome | None) -> bool:
        """Return whether the trial reached the target, or with no target, ran to its end."""
        if outcome is None or outcome.stopped_by in (PRUNED, FAILED, INTERRUPTED):
            return False
        return self.target is None or outcome.stopped_by == "return"

    def score(self, outcome: Outcome | None) -> tuple[bool, float]:
        """Return a sort key. Complete trials rank highest, and the others rank by their return."""
        if outcome is None or outcome.mean_return is None:
            return False, -math.inf
        if self.target is not None and self.is_complete(outcome):
            return True, -math.log(outcome.seconds)
        return self.is_complete(outcome), outcome.mean_return
