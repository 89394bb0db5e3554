"""Read the runs that are compared, and reduce each group to a median and an interval."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from statistics import median
from typing import Any

from outpace.config import stored
from outpace.config.files import PathLike
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.groups import find_groups
from outpace.run.history import Row, read_history
from outpace.run.metrics import policy_column
from outpace.run.seeds import band, confidence, differing_keys, median_and_interval
from outpace.run.summary import read_summary
from outpace.tools.compare import plot as plotting
from outpace.tools.compare.report import Comparison
from outpace_worker.errors import UsageError, printable

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class _SavedRun:
    folder: RunFolder
    rows: list[Row]
    stopped_by: str | None

    @property
    def has_ended(self) -> bool:
        return self.stopped_by in ("steps", "time", "return", "callback")


def compare(*runs: PathLike | list[PathLike], plot: PathLike | None = None) -> Comparison:
    """Compare the mean return of the last 100 training episodes. Print the result to read it.

    Each of `runs` is a run, the folder of a group that `seeds` made, or a list of those. `plot` is
    a .pdf, .svg or .png file for the learning curves.
    """
    paths = [path for each in runs for path in (each if isinstance(each, list) else [each])]
    if not paths:
        raise UsageError("Say which runs to compare.")
    path = None if plot is None else plotting.checked_path(plot)
    found = find_groups(paths)
    settings = [_shared_settings(name, folders) for name, folders in found.items()]
    keys = [key for key in differing_keys(settings) if key != "seed"]
    groups, curves = [], {}
    for (name, folders), own in zip(found.items(), settings, strict=True):
        for policy, column in _return_columns(folders[0]).items():
            saved = [_read(folder, column) for folder in folders]
            label = f"{name}: {policy}" if policy else name
            differences = {key: own[key] for key in keys if key in own}
            groups.append(_summarize(label, saved, column) | {"settings": differences})
            rows, have_ended = [run.rows for run in saved], [run.has_ended for run in saved]
            curves[label] = {x: band(rows, x, column, have_ended) for x in ("steps", "seconds")}
    if path:
        plotting.write(path, curves)
    return Comparison(groups, str(path) if path else None)


def _return_columns(folder: RunFolder) -> dict[str, str]:
    policies = (journal.sessions(folder.journal) or [{}])[-1].get("policies") or ()
    return {name: policy_column(name, "mean_return") for name in policies} or {"": "mean_return"}


def _read(folder: RunFolder, column: str) -> _SavedRun:
    rows = read_history(folder.metrics, {"steps", "seconds", "rating", column}).sample
    if not rows or column not in rows[-1]:
        raise UsageError(
            f"{folder.path} has no return: no episode has ended, or its metrics.csv cannot be "
            "read. Train it further, or leave it out."
        )
    if "rating" in rows[-1]:
        raise UsageError(
            f"{folder.path} trained by self-play, where neither returns nor ratings compare across "
            "runs. Let two runs play each other: outpace eval RUN --opponent OTHER_RUN"
        )
    return _SavedRun(folder, rows, read_summary(folder.summary).get("stopped_by"))


def _summarize(name: str, saved: list[_SavedRun], column: str) -> dict[str, Any]:
    runs: list[dict[str, Any]] = [
        {
            "run": str(run.folder.path),
            "mean_return": run.rows[-1][column],
            "steps": int(run.rows[-1]["steps"]),
            "seconds": run.rows[-1]["seconds"],
            "stopped_by": run.stopped_by,
        }
        for run in saved
    ]
    middle, low, high = map(float, median_and_interval([run["mean_return"] for run in runs]))
    return {
        "name": name,
        "seeds": len(runs),
        "median": middle,
        "low": low,
        "high": high,
        "confidence": confidence(len(runs)),
        "worst": min(run["mean_return"] for run in runs),
        **{key: median(run[key] for run in runs) for key in ("steps", "seconds")},
        "unfinished": sum(not run.has_ended for run in saved),
        "runs": runs,
    }


def _shared_settings(name: str, folders: list[RunFolder]) -> dict[str, Any]:
    """A setting in which the group's own seeds differ is "mixed"."""
    settings = [stored.flat(folder.settings()) for folder in folders]
    if mixed := [key for key in differing_keys(settings) if key != "seed"]:
        log.warning("%s", printable(f"The seeds of {name} also differ in {', '.join(mixed)}."))
    return settings[0] | dict.fromkeys(mixed, "mixed")
