"""Decide which trial runs next: search first, and then confirm the winner on fresh seeds.

The decision depends only on the trials so far and the time left, so a study can resume anywhere.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from outpace.tools.tune.trials import CONFIRMATION, DEFAULTS, FIRST, SEARCH, Objective, Trial

# The confirmation gets time for the most seeds if that takes a small share of the budget, and for
# the fewest seeds if that takes a large share. Fewer than three seeds can prove nothing.
_MAX_SEEDS, _SMALL_SHARE = 10, 0.2
_MIN_SEEDS, _LARGE_SHARE = 3, 0.5
_RERUN_FACTOR = 1.5  # The winner's run was a lucky one, so expect another seed to take longer.
_TIME_LIMIT_FACTOR = 4


@dataclass
class Schedule:
    trials: list[Trial]
    objective: Objective
    budget: float
    tries_defaults: bool

    @property
    def first(self) -> Trial | None:
        """Return the trial with the user's settings, once it has ended."""
        return next((trial for trial in self._with_role(FIRST) if trial.outcome), None)

    @property
    def winner(self) -> Trial | None:
        """Return the best trial after the first. It stays the same during the confirmation."""
        for trial in reversed(self.trials):
            if trial.role != CONFIRMATION:
                break
            if self.trials[trial.of].role != FIRST:
                return self.trials[trial.of]
        candidates = [
            trial
            for trial in self._with_role(DEFAULTS, SEARCH)
            if trial.outcome and trial.outcome.mean_return is not None
        ]
        return max(candidates, key=lambda trial: self.objective.score(trial.outcome), default=None)

    @property
    def expected_seconds(self) -> float:
        """Return how long a good trial trains."""
        winner = self.winner
        if winner and winner.outcome and self.objective.is_complete(winner.outcome):
            return winner.outcome.seconds
        return self.objective.trial_seconds

    @property
    def time_limit(self) -> float:
        """Return the seconds of training after which a trial that starts now is stopped."""
        if self.objective.target is None:
            return self.objective.trial_seconds
        return min(self.objective.trial_seconds, _TIME_LIMIT_FACTOR * self.expected_seconds)

    def confirmations(self, original: Trial) -> list[Trial]:
        return [trial for trial in self._with_role(CONFIRMATION) if trial.of == original.number]

    def next(self, seconds_left: float, jobs: int) -> tuple[str, Trial | None] | None:
        """Return the next trial's role and the trial that it reruns, or None to start nothing."""
        first, winner = self.first, self.winner
        if first is None:  # It runs alone, to measure how much of the machine one trial uses.
            return None if self._with_role(FIRST) else (FIRST, None)
        if self.tries_defaults and not self._with_role(DEFAULTS):
            return DEFAULTS, None
        if winner is None:
            return SEARCH, None

        def seconds_for(seeds: int) -> float:
            mean = (self._rerun_seconds(winner, winner) + self._rerun_seconds(first, winner)) / 2
            return math.ceil(2 * seeds / jobs) * mean

        reserved = max(
            min(seconds_for(_MAX_SEEDS), _SMALL_SHARE * self.budget),
            min(seconds_for(_MIN_SEEDS), _LARGE_SHARE * self.budget),
        )
        if seconds_left > reserved + self.time_limit:
            return SEARCH, None
        seeds = len(self.confirmations(winner))
        if len(self.confirmations(first)) < seeds:
            return CONFIRMATION, first
        if seeds < _MAX_SEEDS and seconds_left > seconds_for(1):
            return CONFIRMATION, winner
        return None

    def _rerun_seconds(self, trial: Trial, winner: Trial) -> float:
        """Estimate a rerun's wall-clock time. The first trial's own start-up includes imports."""
        assert trial.outcome is not None
        assert winner.outcome is not None
        start_up = winner.outcome.wall_seconds - winner.outcome.seconds
        return start_up + min(self.time_limit, _RERUN_FACTOR * trial.outcome.seconds)

    def _with_role(self, *roles: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.role in roles and not trial.was_interrupted]
