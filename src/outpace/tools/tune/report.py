"""What a study found: whether its winner is really better, in words and as `summary.json`."""

from __future__ import annotations

import json
import math
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.space import shown
from outpace.tools.tune.trials import CUT, DEFAULTS, FAILED, PRUNED, Aim, Outcome, Trial
from outpace.utils.format import counted, duration
from outpace_worker.errors import printable

FORMAT = 1
BETTER, UNCLEAR, NO_BETTER, UNCONFIRMED = "better", "unclear", "no better", "unconfirmed"
_CHANCE = 0.05  # That seeds alone give such a lead.
_VERDICTS = {
    BETTER: "The winner is better than the first trial.",
    UNCLEAR: "The winner is ahead, but no better than luck with seeds could explain.",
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
        cls, path: Path, schedule: Schedule, seconds: float, stopped_by: str, lanes: int
    ) -> StudyReport:
        aim, first, winner = schedule.aim, schedule.first, schedule.winner()
        assert first is not None
        winners, firsts = ([pair[side] for pair in schedule.pairs()] for side in (0, 1))
        return cls(
            path, seconds, stopped_by, aim.target, aim.trial_seconds, lanes,
            _verdict(schedule, winners, firsts),
            _confirmed(aim, first, firsts),
            _confirmed(aim, winner, winners) if winner else None,
            [_entry(trial) for trial in schedule.trials],
        )  # fmt: skip

    @property
    def settings(self) -> dict[str, Any]:
        """The searched ones that go into the config: the winner's only if it is proven."""
        chosen = self.winner if self.winner and self.verdict == BETTER else self.first
        return dict(chosen["settings"])

    def to_json(self) -> str:
        data = asdict(self)
        names = {"study": str(data.pop("path")), "config": str(self.path / "config.yaml")}
        return json.dumps({"format": FORMAT, **names, "settings": self.settings, **data}, indent=2)

    def __str__(self) -> str:
        ends = Counter(trial["stopped_by"] for trial in self.trials)
        mishaps = {"pruned": ends[PRUNED], "failed": ends[FAILED], "cut short": ends[CUT]}
        notes = "".join(f", {count:,} {end}" for end, count in mishaps.items() if count)
        lines = [f"Ran {counted(len(self.trials), 'trial')} in {duration(self.seconds)}{notes}."]
        if self.winner is None:
            lines.append("No trial but the first came to an end, so the config keeps its settings.")
        else:
            is_usual = self.winner["role"] == DEFAULTS
            lines.append(
                f"The winner is trial {self.winner['number']}{', our defaults' * is_usual}:"
            )
            lines += [f"  {line}" for line in self._changes(self.winner["settings"])]
            if seeds := len(self.winner["confirmation"]):
                lines.append(f"On {counted(seeds, 'fresh seed')}, the median (and the range):")
                lines.append(f"  the winner       {self._spread(self.winner['confirmation'])}")
                lines.append(f"  the first trial  {self._spread(self.first['confirmation'])}")
            kept = "" if self.verdict == BETTER else " The config keeps your settings."
            lines.append(_VERDICTS[self.verdict] + kept)
        if self.until_return is not None and not ends["return"]:
            lines.append(
                f"No trial reached a return of {self.until_return:g} in the "
                f"{duration(self.trial_seconds)} that it had. Raise --trial-time, in a new study."
            )
        path = shlex.quote(str(self.path))
        if self.stopped_by == "signal" or self.verdict == UNCONFIRMED:
            more = "" if self.stopped_by == "signal" else " and a longer --time"
            lines.append(f"To go on, run the same command with --out {path}{more}.")
        lines.append(f"See the trials:  outpace watch {path}")
        lines.append(f"Train:           outpace train --config {path}/config.yaml")
        return "\n".join(map(printable, lines))

    def _changes(self, settings: dict[str, Any]) -> list[str]:
        before = self.first["settings"]
        return [
            f"{key:<21}{shown(settings[key]) if key in settings else 'unset'}"
            + (f"  (you gave {shown(before[key])})" if key in before else "")
            for key in settings | before
        ]

    def _spread(self, runs: list[dict[str, Any]]) -> str:
        say: Callable[[float], str]
        key, say = "mean_return", "{:,.5g}".format
        lead, lacking = "a return of", "failed"
        if self.until_return is not None:
            key, say = "seconds", duration
            lead, lacking = f"reached {self.until_return:g} in", "fell short"
        values = [run[key] for run in runs if run["is_whole"]]
        if not values:
            return f"{lacking} on every seed"
        words = f"{lead} {say(median(values))} ({say(min(values))} to {say(max(values))})"
        return words + (f", but {lacking} on {short}" if (short := len(runs) - len(values)) else "")


def _verdict(schedule: Schedule, winners: list[Outcome], firsts: list[Outcome]) -> str:
    from scipy.stats import mannwhitneyu

    aim, first, winner = schedule.aim, schedule.first, schedule.winner()
    if not (first and winner):
        return NO_BETTER
    if not winners:
        is_ahead = schedule.mean_score(winner) > aim.score(first.outcome)
        return UNCONFIRMED if is_ahead else NO_BETTER
    # By ranks, in which a run that fell short or failed is simply among the last.
    ours, theirs = (
        [max(aim.score(outcome), -math.ldexp(1, 1000)) for outcome in side]
        for side in (winners, firsts)
    )
    if median(ours) <= median(theirs):
        return NO_BETTER
    chance = mannwhitneyu(ours, theirs, alternative="greater").pvalue
    return BETTER if round(chance, 6) <= _CHANCE else UNCLEAR


def _entry(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome or Outcome(CUT)
    own = {key: getattr(trial, key) for key in ("number", "role", "of", "seed", "settings")}
    keys = ("stopped_by", "seconds", "steps", "mean_return", "error")
    return own | {"run": f"trials/{trial.name}"} | {key: getattr(outcome, key) for key in keys}


def _confirmed(aim: Aim, trial: Trial, runs: list[Outcome]) -> dict[str, Any]:
    figures = [
        {"seconds": run.seconds, "mean_return": run.mean_return, "is_whole": aim.is_whole(run)}
        for run in runs
    ]
    return _entry(trial) | {"confirmation": figures}
