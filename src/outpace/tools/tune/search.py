"""One session of a study: start trials as lanes come free, until the time is spent."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from outpace.run.folder import RunFolder
from outpace.tools.tune.pool import Lanes
from outpace.tools.tune.schedule import Next, Schedule
from outpace.tools.tune.space import Space, shown
from outpace.tools.tune.study import Study
from outpace.tools.tune.trials import (
    CONFIRMATION,
    CUT,
    DEFAULTS,
    FAILED,
    FIRST,
    REPEAT,
    Outcome,
    Trial,
)
from outpace.tools.tune.worker import TrialConfig
from outpace.utils.format import duration
from outpace.utils.signals import stopping_on_signals
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import OutpaceError, printable

_NOTING_SECONDS = 5.0  # The most of the budget that a kill can give back.
_MOST_FAILURES = 6  # With no trial that did not fail.

log = logging.getLogger("outpace")


@dataclass
class Search:
    folder: RunFolder
    study: Study
    space: Space
    schedule: Schedule
    lanes: Lanes
    count_lanes: Callable[[Outcome], int]  # From the first trial that did not fail.
    began: float

    def __post_init__(self) -> None:
        self._clock_zero = self.began - (self.study.noted("seconds") or 0.0)
        self._noted_at = 0.0
        self._is_halted = self._is_divided = False

    @property
    def seconds(self) -> float:
        """Of all sessions."""
        return perf_counter() - self._clock_zero

    def run(self) -> str:
        """Returns why it stopped."""
        with stopping_on_signals(self._halt):
            try:
                while not self._is_halted and self._keeps_lanes_busy():
                    for trial, outcome in self.lanes.poll():
                        self._end(trial, outcome)
                    if self.seconds > self._noted_at + _NOTING_SECONDS:
                        self._note_the_time()
            finally:
                for trial in self.lanes.running:
                    if trial.outcome is None:
                        self.study.end(trial, Outcome(CUT), self.schedule.aim)
                self._note_the_time()
        return "signal" if self._is_halted else "time"

    def _keeps_lanes_busy(self) -> bool:
        lanes = self.lanes
        if not (self._is_divided or lanes.running):
            measured = [t.outcome for t in self.study.trials if t.outcome and t.outcome.bytes]
            if measured and self.schedule.first:
                self._is_divided = True
                lanes.divide(self.count_lanes(measured[0]))
        while (left := self.schedule.budget - self.seconds) > 0 and len(lanes.running) < len(lanes):
            if (coming := self.schedule.next(left, len(lanes))) is None:
                break
            self._start(coming)
        return left > 0 and bool(lanes.running)

    def _start(self, coming: Next) -> None:
        study, space, number = self.study, self.space, len(self.study.trials)
        seed = study.terms["seed"]
        if coming.role != FIRST:
            seed = coming.beside.seed if coming.beside else instance_seed(seed, number)

        def trial_with(settings: dict[str, Any], of: int = number) -> Trial:
            return Trial(number, coming.role, of, settings, seed, self.schedule.budget)

        if coming.like:
            trial = study.repeat(trial_with(coming.like.settings, coming.like.number))
        elif coming.role in (FIRST, DEFAULTS):
            place, own = space.first() if coming.role == FIRST else space.defaults()
            trial = study.search(space.dimensions, lambda _: trial_with(own), place)
        else:
            trial = study.search(space.dimensions, lambda at: trial_with(space.settings_at(at)))
        settings = space.whole(trial.settings) | {"seed": seed}
        folder = self.folder.trials / trial.name
        self.lanes.start(
            trial, TrialConfig(settings, folder, coming.bar, None, not self._is_divided)
        )

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        schedule, trials = self.schedule, self.study.trials
        self.study.end(trial, outcome, schedule.aim)
        tell = log.warning if outcome.stopped_by == FAILED else log.info
        tell("%s", printable(f"{_called(trial)}: {self._came_to(trial, outcome)}"))
        ends = [each.outcome.stopped_by for each in trials if each.outcome and each.counts]
        if set(ends) == {FAILED} and len(ends) >= _MOST_FAILURES:
            raise OutpaceError(f"All {len(ends)} trials failed. The last: {outcome.error}")

    def _came_to(self, trial: Trial, outcome: Outcome) -> str:
        aim, took = self.schedule.aim, duration(outcome.seconds)
        if outcome.stopped_by in (FAILED, CUT):
            return f"failed. {outcome.error}" if outcome.error else "it was cut short."
        earned = "no episode" if outcome.mean_return is None else f"{outcome.mean_return:,.5g}"
        if not aim.is_whole(outcome):
            return f"stopped after {took}, at {earned}."
        words = f"return {earned} in {took}"
        others = [each.outcome for each in self.study.trials if each.of == each.number]
        is_best = all(
            aim.score(outcome) >= aim.score(each) for each in others if aim.is_whole(each)
        )
        if trial.of == trial.number and trial.role != FIRST and is_best:
            settings = " ".join(f"{key}={shown(value)}" for key, value in trial.settings.items())
            return f"{words}, the best so far. {settings}".rstrip()
        return f"{words}."

    def _note_the_time(self) -> None:
        self._noted_at = self.seconds
        self.study.note("seconds", self._noted_at)

    def _halt(self) -> None:
        self._is_halted = True


def _called(trial: Trial) -> str:
    about = {
        FIRST: " (your settings)" if trial.settings else " (our defaults)",
        DEFAULTS: " (our defaults)",
        REPEAT: f" (repeats {trial.of})",
        CONFIRMATION: f" (confirms {trial.of})",
    }
    return f"Trial {trial.number}{about.get(trial.role, '')}"
