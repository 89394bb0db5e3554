"""One session of a study: start a trial whenever a worker is free, until the time is used up."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from outpace.run.folder import RunFolder
from outpace.tools.tune.pool import TrialPool
from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.space import Space, shown
from outpace.tools.tune.study import Study
from outpace.tools.tune.trials import (
    DEFAULTS,
    FAILED,
    FIRST,
    INTERRUPTED,
    NOT_COMPARABLE,
    SEARCH,
    Outcome,
    Trial,
    TrialProgress,
)
from outpace.tools.tune.worker import TrialConfig
from outpace.utils.format import duration
from outpace.utils.signals import stopping_on_signals
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import OutpaceError, UsageError, printable

_SAVE_TIME_EVERY = 5.0  # Seconds. A killed study forgets at most this much of the time it used.
_MAX_FAILURES = 6  # Applies only while every trial has failed.

log = logging.getLogger("outpace")


@dataclass
class Search:
    folder: RunFolder
    study: Study
    space: Space
    schedule: Schedule
    pool: TrialPool
    assign_cores: Callable[[Outcome], list[list[int]]]  # Given a measured trial; a list per job.
    began: float

    def __post_init__(self) -> None:
        self._saved_seconds = self._earlier_seconds = float(self.study.get("seconds") or 0.0)
        self._has_signal = self._has_assigned_cores = False

    @property
    def seconds(self) -> float:
        """Return the time that all sessions of the study have used."""
        return self._earlier_seconds + perf_counter() - self.began

    def run(self) -> str:
        """Run trials, and return why the search stopped."""
        with stopping_on_signals(self._on_signal):
            try:
                while not self._has_signal and self.seconds < self.schedule.budget:
                    self._start_trials()
                    if len(self.pool.idle) == len(self.pool.workers):
                        break
                    self.pool.poll(self._should_prune, self._end)
                    if self.seconds > self._saved_seconds + _SAVE_TIME_EVERY:
                        self._save_seconds()
            finally:
                for trial in self.pool.running:
                    self.study.end(trial, Outcome(INTERRUPTED), self.schedule.objective)
                self._save_seconds()
        return "signal" if self._has_signal else "time"

    def _start_trials(self) -> None:
        pool, schedule = self.pool, self.schedule
        if not self._has_assigned_cores and not pool.running and schedule.first:
            measured = [t.outcome for t in self.study.trials if t.outcome and t.outcome.bytes]
            if measured:
                pool.resize(self.assign_cores(measured[0]))
                self._has_assigned_cores = True
        while pool.idle:
            if not (planned := schedule.next(schedule.budget - self.seconds, len(pool.workers))):
                return
            trial = self._new_trial(*planned)
            config = TrialConfig(
                settings=self.space.all_settings(trial.settings) | {"seed": trial.seed},
                folder=self.folder.trials / trial.folder_name,
                # With no target, the trial's own `time` setting ends it.
                time_limit=math.inf if schedule.objective.target is None else schedule.time_limit,
                measures_usage=not self._has_assigned_cores,
            )
            pool.start(trial, config)

    def _new_trial(self, role: str, original: Trial | None) -> Trial:
        study, space, number = self.study, self.space, len(self.study.trials)
        seed = study.terms["seed"] if role == FIRST else instance_seed(study.terms["seed"], number)
        if original:
            return study.rerun(Trial(number, role, original.number, original.settings, seed))

        def trial_with(settings: dict[str, Any]) -> Trial:
            return Trial(number, role, number, settings, seed)

        if role == SEARCH:
            return study.ask(space.dimensions, lambda params: trial_with(space.settings_at(params)))
        params, settings = space.first() if role == FIRST else space.defaults()
        return study.ask(space.dimensions, lambda _: trial_with(settings), params)

    def _should_prune(self, trial: Trial, progress: TrialProgress) -> bool:
        return self.study.should_prune(trial, progress, self.schedule.expected_seconds)

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        self.study.end(trial, outcome, self.schedule.objective)
        if outcome.error == NOT_COMPARABLE:
            raise UsageError(NOT_COMPARABLE)
        level = logging.WARNING if outcome.stopped_by == FAILED else logging.INFO
        log.log(level, "%s", printable(f"{_title(trial)}: {self._describe(trial, outcome)}"))
        ends = [t.outcome.stopped_by for t in self.study.trials if t.outcome]
        if set(ends) <= {FAILED, INTERRUPTED} and ends.count(FAILED) >= _MAX_FAILURES:
            raise OutpaceError(f"All {ends.count(FAILED)} trials failed. The last: {outcome.error}")

    def _describe(self, trial: Trial, outcome: Outcome) -> str:
        if outcome.stopped_by in (FAILED, INTERRUPTED):
            return f"failed. {outcome.error}" if outcome.error else "interrupted."
        result = "no episode" if outcome.mean_return is None else f"{outcome.mean_return:,.5g}"
        if not self.schedule.objective.is_complete(outcome):
            return f"stopped after {duration(outcome.seconds)}, at {result}."
        text = f"return {result} in {duration(outcome.seconds)}"
        score, first = self.schedule.objective.score, self.schedule.first
        if trial is self.schedule.winner and first and score(outcome) > score(first.outcome):
            settings = " ".join(f"{key}={shown(value)}" for key, value in trial.settings.items())
            return f"{text}, the best so far. {settings}".rstrip()
        return f"{text}."

    def _save_seconds(self) -> None:
        self._saved_seconds = self.seconds
        self.study.set("seconds", self._saved_seconds)

    def _on_signal(self) -> None:
        self._has_signal = True


def _title(trial: Trial) -> str:
    if trial.role == SEARCH:
        return f"Trial {trial.number}"
    if trial.is_rerun:
        return f"Trial {trial.number} (confirms {trial.of})"
    has_defaults = trial.role == DEFAULTS or not trial.settings
    return f"Trial {trial.number} ({'our defaults' if has_defaults else 'your settings'})"
