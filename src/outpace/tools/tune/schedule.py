"""What to try next: search, then repeat the best on new seeds, then confirm the winner.

It is a function of the trials so far and the time that is left, so a resumed study needs no more.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from outpace.tools.tune.trials import (
    CONFIRMATION,
    DEFAULTS,
    FIRST,
    REPEAT,
    SEARCH,
    Aim,
    Bar,
    Outcome,
    Trial,
)

_PAIRS = 3, 10  # That confirm the winner: the least that time is kept for, and the most.
_CONFIRMING_SHARES = 0.2, 0.5  # Of the budget: what the most pairs may take, and the least.
_REPEATING_SHARE = 0.2
_CONTENDERS = 8  # When the repeats begin. Two are left at their end.
_CUSHION = 1.25  # A leader's time is a lucky one.
_GIVING_UP = 4  # Times the leader's time, for a trial that is not pruned by its curve.


class Next(NamedTuple):
    role: str
    bar: Bar
    like: Trial | None = None  # Whose settings it repeats,
    beside: Trial | None = None  # and whose seed.


@dataclass
class Schedule:
    trials: list[Trial]
    aim: Aim
    budget: float
    wants_defaults: bool

    @property
    def first(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.role == FIRST and trial.counts), None)

    def winner(self) -> Trial | None:
        """Of all but the first trial. A single lucky run does not beat many good ones."""
        ranked = self._contenders()
        most = max((len(self._runs_of(trial)) for trial in ranked), default=0)
        return next((trial for trial in ranked if 2 * len(self._runs_of(trial)) > most), None)

    def pairs(self) -> list[tuple[Outcome, Outcome]]:
        """The winner's and the first trial's, on each seed that both have finished."""
        sides = [{t.seed: t.outcome for t in side if t.outcome} for side in self._confirmations()]
        return [(ours, sides[1][seed]) for seed, ours in sides[0].items() if seed in sides[1]]

    def next(self, left: float, lanes: int) -> Next | None:
        """None if there is nothing to start for now."""
        running = [trial for trial in self.trials if trial.outcome is None]
        if self.first is None:  # It runs alone, which shows how much of the machine one takes.
            return None if running else Next(FIRST, self.aim.limit(math.inf))
        if self.wants_defaults and not any(t.role == DEFAULTS for t in self._live_or_counted()):
            return Next(DEFAULTS, self._search_bar())
        if (winner := self.winner()) is None:
            return Next(SEARCH, self._search_bar())
        own, firsts = self._costs(winner, self.first)
        kept = min(_PAIRS[1] * (own + firsts) / lanes, _CONFIRMING_SHARES[0] * self.budget)
        least = math.ceil(2 * _PAIRS[0] / lanes) * (own + firsts) / 2
        spare = left - own - max(kept, min(least, _CONFIRMING_SHARES[1] * self.budget))
        begun = {trial.role for trial in self.trials if trial.budget == self.budget}
        if spare <= 0 or CONFIRMATION in begun:
            if any(trial.role != CONFIRMATION for trial in running):
                return None
            return self._confirmation(winner, self.first, left - (own + firsts) / min(lanes, 2))
        repeating, ranked = _REPEATING_SHARE * self.budget, self._contenders()
        if (spare > repeating and REPEAT not in begun) or len(ranked) < 2:
            return Next(SEARCH, self._search_bar())
        affordable = repeating * lanes / own / 2
        field = ranked[: max(2, math.ceil(min(_CONTENDERS, affordable) * spare / repeating))]
        repeats = [trial.of for trial in self._live_or_counted() if trial.role == REPEAT]
        return Next(REPEAT, self._limit(winner), min(field, key=lambda t: repeats.count(t.number)))

    def _confirmation(self, winner: Trial, first: Trial, spare: float) -> Next | None:
        winners, firsts = self._confirmations()
        for trial in winners:
            if all(other.seed != trial.seed for other in firsts):
                return Next(CONFIRMATION, self._limit(winner), first, trial)
        if len(winners) < _PAIRS[1] and spare > 0:
            return Next(CONFIRMATION, self._limit(winner), winner)
        return None

    def _confirmations(self) -> list[list[Trial]]:
        """The winner's and the first trial's. They have no say in who wins, so they keep."""
        trials = [trial for trial in self._live_or_counted() if trial.role == CONFIRMATION]
        sides = self.winner(), self.first
        return [[t for t in trials if side and t.of == side.number] for side in sides]

    def _contenders(self) -> list[Trial]:
        """The best first, by all their runs."""
        tried = [t for t in self.trials if t.role in (DEFAULTS, SEARCH)]
        whole = [trial for trial in tried if self.aim.is_whole(trial.outcome)]
        scored = whole or [t for t in tried if math.isfinite(self.aim.score(t.outcome))]
        best = sorted(scored, key=lambda trial: -self.aim.score(trial.outcome))[:_CONTENDERS]
        best += [trial for trial in whole if trial.role == DEFAULTS and trial not in best]
        return sorted(best, key=lambda trial: -self.mean_score(trial))

    def mean_score(self, trial: Trial) -> float:
        """A crash now and then is the simulator's doing, and not that of the settings."""
        scores = [self.aim.score(outcome) for outcome in self._runs_of(trial)]
        finite = list(filter(math.isfinite, scores))
        return fmean(finite) if 2 * len(finite) >= len(scores) else -math.inf

    def _runs_of(self, trial: Trial) -> list[Outcome]:
        runs = [t for t in self.trials if t.of == trial.number and t.role != CONFIRMATION]
        return [run.outcome for run in runs if run.outcome and run.counts]

    def _costs(self, winner: Trial, first: Trial) -> tuple[float, float]:
        """Wall-clock seconds for one more run of each."""
        assert first.outcome is not None
        runs = self._runs_of(winner)
        start = median(run.wall_seconds - run.seconds for run in runs)
        limit = min(self._limit(winner).most_seconds, self.aim.trial_seconds)
        own = min(limit, _CUSHION * median(run.seconds for run in runs))
        firsts = first.outcome.seconds if self.aim.is_whole(first.outcome) else limit
        return start + own, start + min(limit, _CUSHION * firsts)

    def _limit(self, winner: Trial) -> Bar:
        runs = [run.seconds for run in self._runs_of(winner) if self.aim.is_whole(run)]
        return self.aim.limit(_GIVING_UP * median(runs) if runs else math.inf)

    def _search_bar(self) -> Bar:
        return self.aim.bar([t.outcome for t in self.trials if t.outcome and t.of == t.number])

    def _live_or_counted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome is None or trial.counts]
