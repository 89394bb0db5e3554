"""A study's result and its verdict on the winner, as text and as `summary.json`."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.space import shown
from outpace.tools.tune.trials import (
    DEFAULTS,
    FAILED,
    INTERRUPTED,
    PRUNED,
    Objective,
    Outcome,
    Trial,
)
from outpace.utils.format import counted, duration
from outpace_worker.errors import printable

FORMAT = 1
BETTER, UNCLEAR, NO_BETTER, UNCONFIRMED = "better", "unclear", "no better", "unconfirmed"
_SIGNIFICANCE = 0.05
_VERDICT_SENTENCES = {
    BETTER: "The winner is better than the first trial.",
    UNCLEAR: "The winner is ahead, but luck with the seeds could explain that.",
    NO_BETTER: "The winner is no better than the first trial.",
    UNCONFIRMED: "The winner was not confirmed on fresh seeds, so its lead may be luck.",
}


@dataclass(frozen=True)
class StudyReport:
    path: Path
    seconds: float
    stopped_by: str
    until_return: float | None
    trial_seconds: float
    side_by_side: int
    verdict: str
    first: dict[str, Any]
    winner: dict[str, Any] | None
    trials: list[dict[str, Any]]

    @classmethod
    def of(
        cls, path: Path, schedule: Schedule, seconds: float, stopped_by: str, jobs: int
    ) -> StudyReport:
        objective, first, winner = schedule.objective, schedule.first, schedule.winner
        assert first is not None
        winner_runs, first_runs = _confirmation_runs(schedule, winner, first)
        return cls(
            path=path,
            seconds=seconds,
            stopped_by=stopped_by,
            until_return=objective.target,
            trial_seconds=objective.trial_seconds,
            side_by_side=jobs,
            verdict=_verdict(objective, winner, first, winner_runs, first_runs),
            first=_entry_with_runs(objective, first, first_runs),
            winner=_entry_with_runs(objective, winner, winner_runs) if winner else None,
            trials=[_entry(trial) for trial in schedule.trials],
        )

    @property
    def settings(self) -> dict[str, Any]:
        """Return the searched settings for the config. They are the winner's only if proven."""
        chosen = self.winner if self.winner and self.verdict == BETTER else self.first
        return dict(chosen["settings"])

    def to_json(self) -> str:
        data = asdict(self)
        names = {"study": str(data.pop("path")), "config": str(self.path / "config.yaml")}
        return json.dumps({"format": FORMAT, **names, "settings": self.settings, **data}, indent=2)

    def __str__(self) -> str:
        ends = Counter(trial["stopped_by"] for trial in self.trials)
        words = {PRUNED: "pruned", FAILED: "failed", INTERRUPTED: "interrupted"}
        counts = "".join(f", {ends[end]:,} {word}" for end, word in words.items() if ends[end])
        lines = [f"Ran {counted(len(self.trials), 'trial')} in {duration(self.seconds)}{counts}."]
        lines += self._winner_lines()
        if self.until_return is not None and not ends["return"]:
            lines.append(
                f"No trial reached a return of {self.until_return:g} in the "
                f"{duration(self.trial_seconds)} that it had. Raise --trial-time, in a new study."
            )
        path = shlex.quote(str(self.path))
        if self.stopped_by == "signal" or self.verdict == UNCONFIRMED:
            more = "" if self.stopped_by == "signal" else " and a longer --time"
            lines.append(f"To continue, run the same command with --out {path}{more}.")
        lines.append(f"See the trials:  outpace watch {path}")
        lines.append(f"Train:           outpace train --config {path}/config.yaml")
        return "\n".join(map(printable, lines))

    def _winner_lines(self) -> list[str]:
        if self.winner is None:
            return ["Only the first trial came to an end, so the config keeps its settings."]
        name = ", our defaults" if self.winner["role"] == DEFAULTS else ""
        lines = [f"The winner is trial {self.winner['number']}{name}:"]
        settings, user_settings = self.winner["settings"], self.first["settings"]
        for key in settings | user_settings:
            value = shown(settings[key]) if key in settings else "unset"
            note = f"  (you gave {shown(user_settings[key])})" if key in user_settings else ""
            lines.append(f"  {key:<21}{value}{note}")
        if seeds := len(self.winner["confirmation"]):
            lines.append(f"On {counted(seeds, 'fresh seed')}, the median (and the range):")
            lines.append(f"  the winner       {self._summarize(self.winner['confirmation'])}")
            lines.append(f"  the first trial  {self._summarize(self.first['confirmation'])}")
        kept = "" if self.verdict == BETTER else " The config keeps your settings."
        return [*lines, _VERDICT_SENTENCES[self.verdict] + kept]

    def _summarize(self, runs: list[dict[str, Any]]) -> str:
        show: Callable[[float], str]
        if self.until_return is None:
            key, show = "mean_return", "{:,.5g}".format
            success, failure = "a return of", "failed"
        else:
            key, show = "seconds", duration
            success, failure = f"reached {self.until_return:g} in", "fell short"
        values = [run[key] for run in runs if run["is_whole"]]
        if not values:
            return f"{failure} on every seed"
        text = f"{success} {show(median(values))} ({show(min(values))} to {show(max(values))})"
        missing = len(runs) - len(values)
        return f"{text}, but {failure} on {missing}" if missing else text


def _confirmation_runs(
    schedule: Schedule, winner: Trial | None, first: Trial
) -> tuple[list[Outcome], list[Outcome]]:
    """Return equally many finished reruns of the winner and of the first trial."""
    if winner is None:
        return [], []
    winner_runs = [trial.outcome for trial in schedule.confirmations(winner) if trial.outcome]
    first_runs = [trial.outcome for trial in schedule.confirmations(first) if trial.outcome]
    return winner_runs[: len(first_runs)], first_runs[: len(winner_runs)]


def _verdict(
    objective: Objective,
    winner: Trial | None,
    first: Trial,
    winner_runs: list[Outcome],
    first_runs: list[Outcome],
) -> str:
    from scipy.stats import mannwhitneyu

    if winner is None:
        return NO_BETTER
    if not winner_runs:
        is_ahead = objective.score(winner.outcome) > objective.score(first.outcome)
        return UNCONFIRMED if is_ahead else NO_BETTER
    scores = sorted(map(objective.score, winner_runs + first_runs))
    winner_ranks = [scores.index(objective.score(run)) for run in winner_runs]
    first_ranks = [scores.index(objective.score(run)) for run in first_runs]
    if median(winner_ranks) <= median(first_ranks):
        return NO_BETTER
    p_value = mannwhitneyu(winner_ranks, first_ranks, alternative="greater").pvalue
    return BETTER if round(p_value, 6) <= _SIGNIFICANCE else UNCLEAR


def _entry(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome or Outcome(INTERRUPTED)
    entry = {key: getattr(trial, key) for key in ("number", "role", "of", "seed", "settings")}
    entry["run"] = f"trials/{trial.folder_name}"
    keys = ("stopped_by", "seconds", "steps", "mean_return", "error")
    return entry | {key: getattr(outcome, key) for key in keys}


def _entry_with_runs(objective: Objective, trial: Trial, runs: list[Outcome]) -> dict[str, Any]:
    figures = [
        {"seconds": r.seconds, "mean_return": r.mean_return, "is_whole": objective.is_complete(r)}
        for r in runs
    ]
    return _entry(trial) | {"confirmation": figures}
