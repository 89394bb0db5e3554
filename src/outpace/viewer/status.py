"""Read a run's status for the page from the files in its folder."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outpace.config import algorithms, stored
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.history import START_ROW, History, Row, read_history
from outpace.run.learning_record import describe, describe_decision
from outpace.run.metrics import policy_column
from outpace.run.phases import PHASES
from outpace.run.summary import STOP_REASONS, read_summary
from outpace.utils.format import duration
from outpace.viewer.curves import charts_for
from outpace.viewer.mailbox import Mailbox
from outpace_worker.errors import OutpaceError

_PHASE_COLUMNS = {phase: f"{phase}_seconds" for phase in PHASES if phase != "other"}
_COLUMNS = {"steps", "seconds", "episodes", "restarts", *_PHASE_COLUMNS.values()}
_RECENT_SECONDS = 30.0
_MAX_FAULTS = 50
_VIDEO_NAME = re.compile(r"step-(\d+)\.mp4")
_UNFINISHED = {"signal": "Interrupted", "error": "Failed", "pruned": "Pruned"}


class WatchedRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.mailbox = folder, Mailbox(folder.live)
        self.rows: list[Row] = []  # A sample of metrics.csv, as of the last status.
        self._cache: dict[Path, tuple[Any, Any]] = {}

    def status(self) -> dict[str, Any]:
        folder, heartbeat = self.folder, self.mailbox.read_heartbeat()
        entries = self._read(folder.journal, journal.read)
        summary, settings = self._read(folder.summary, read_summary), self._settings()
        sessions = [entry for entry in entries if entry.get("event") == journal.SESSION]
        session = sessions[-1] if sessions else {}
        policies = list(session.get("policies", ()))
        columns = _COLUMNS | {chart.y for chart in charts_for(policies)}
        history: History = self._read(folder.metrics, lambda path: read_history(path, columns))
        plan = session.get("plan") or summary.get("plan") or {}
        faults = [entry for entry in entries if entry.get("event") == journal.FAULT]
        self.rows, last = history.sample, history.latest[-1] if history.latest else {}
        rate, shares = _recent_speed(history.latest, last.get("seconds", 0.0) - _RECENT_SECONDS)
        live = heartbeat if heartbeat and not summary else {}
        if live.get("seconds_without_steps"):
            rate = 0.0
        elif rate is None and live.get("steps"):  # The first update may be minutes away.
            rate = live["steps"] / max(live["seconds"], 1e-9)
        elif summary:
            rate, shares = summary.get("steps_per_second"), summary.get("shares") or {}
        learning, algo = live.get("learning") or summary.get("learning"), str(settings.get("algo"))
        now = last | {key: live[key] for key in ("steps", "seconds") if key in live}
        returns = {name: last.get(policy_column(name, "mean_return")) for name in policies}
        return {
            "path": str(folder.path),
            "algo": algorithms.get(algo).title if algo in algorithms.REGISTRY else None,
            **_state(live, summary, entries[-1] if entries else {}, folder),
            "settings": {key: _as_text(value) for key, value in stored.flat(settings).items()},
            "budget": {key: settings.get(key) for key in ("steps", "until_return")},
            "seconds_left": _seconds_left(live, settings.get("steps"), rate),
            "now": now | {"steps_per_second": rate},
            "returns": ({"rating": last["rating"]} if "rating" in last else {}) | returns,
            "policies": policies,
            "learning": _learning(learning) if learning else [],
            "ceiling": _ceiling(plan, rate, shares),
            "shares": [(p, PHASES[p].doing, shares[p]) for p in PHASES if p in shares],
            "bottleneck": _bottleneck(shares),
            "plan": _plan_first(session.get("lines") or plan.get("reasons") or []),
            "instances": plan.get("envs") or 1,
            "has_extra_instance": live.get("extra_instance") is not None,
            "session": session.get("time"),
            "faults": faults[::-1][:_MAX_FAULTS],
            "videos": self.videos(),
        }

    def videos(self) -> dict[str, int]:
        """Return each video's name and step. Skip symlinks, which could lead out of the run."""
        folder = self.folder.videos
        paths = [] if folder.is_symlink() else sorted(folder.glob("step-*.mp4"))
        matches = (_VIDEO_NAME.fullmatch(path.name) for path in paths if not path.is_symlink())
        return {match[0]: int(match[1]) for match in matches if match}

    def _settings(self) -> dict[str, Any]:
        try:
            return dict(self._read(self.folder.config, lambda _: self.folder.settings()))
        except OutpaceError:  # Someone is editing the config, or has removed the run.
            return {}

    def _read(self, path: Path, reader: Callable[[Path], Any]) -> Any:
        """Return `reader(path)`, cached until the file changes."""
        try:
            stat = path.stat()
            version = stat.st_ino, stat.st_size, stat.st_mtime_ns
        except OSError:
            version = None
        if path not in self._cache or self._cache[path][0] != version:
            self._cache[path] = version, reader(path)
        return self._cache[path][1]


def _state(
    live: dict[str, Any], summary: dict[str, Any], last_entry: dict[str, Any], folder: RunFolder
) -> dict[str, str]:
    """A state for the page's code, a word for it, and a sentence that explains it."""
    stopped_by = str(summary.get("stopped_by"))
    if seconds := live.get("seconds_without_steps"):
        state, label = "waiting", "No steps"
        cause = "failed, and is restarting" if live.get("is_restarting") else "may be hanging"
        reason = f"No step has ended for {duration(seconds)}. The env {cause}."
    elif live:
        state, label, reason = "training", "Training", ""
    elif summary:
        state = "stopped" if stopped_by in _UNFINISHED else "finished"
        label = _UNFINISHED.get(stopped_by, "Finished")
        reason = f"It trained until {STOP_REASONS.get(stopped_by, 'it ended')}."
    else:
        state, label = "stopped", "Not running"
        reason = f"Its process has gone. To go on: outpace resume {folder.path}"
    has_failed = stopped_by == "error" or not (summary or live)
    if has_failed and last_entry.get("event") == journal.ERROR:
        label, reason = "Failed", str(last_entry.get("cause"))
    return {"state": state, "label": label, "reason": reason}


def _seconds_left(live: dict[str, Any], steps: int | None, rate: float | None) -> float | None:
    """Until the first limit. It is infinite if the run has only a target return."""
    if not (live and rate):
        return None
    by_time = live["last_second"] - live["seconds"]
    return float(max(0.0, min(by_time, (steps - live["steps"]) / rate) if steps else by_time))


def _as_text(value: Any) -> str:
    """As config.yaml has it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(list(value) if isinstance(value, tuple) else value)


def _learning(learning: dict[str, Any]) -> list[str]:
    return describe(learning) + [describe_decision(each) for each in learning["decisions"][::-1]]


def _plan_first(lines: list[str]) -> list[str]:
    """Move the plan and its indented reasons, which end a session's banner, to the front."""
    plan = max((i for i, line in enumerate(lines) if not line.startswith(" ")), default=0)
    return [line.strip() for line in lines[plan:] + lines[:plan]]


def _recent_speed(rows: list[Row], since: float) -> tuple[float | None, dict[str, float]]:
    """Return steps/s and each phase's share of the time after `since`, or over the last row."""
    if not rows:
        return None, {}
    if len(rows) == 1:
        rows = [START_ROW, *rows]
    first = max(0, sum(row["seconds"] <= since for row in rows[:-1]) - 1)
    seconds = max(rows[-1]["seconds"] - rows[first]["seconds"], 1e-9)
    spent = {
        p: sum(row.get(key, 0.0) for row in rows[first + 1 :]) for p, key in _PHASE_COLUMNS.items()
    }
    spent["other"] = max(0.0, seconds - sum(spent.values()))
    shares = {phase: part / sum(spent.values()) for phase, part in spent.items()}
    return (rows[-1]["steps"] - rows[first]["steps"]) / seconds, shares


def _ceiling(plan: dict[str, Any], rate: float | None, shares: dict[str, float]) -> float | None:
    """Return the steps/s with no agent: the planner's measurement, or else an estimate."""
    if measured := plan.get("ceiling_steps_per_second"):
        return float(measured)
    # Only under `inline` do the shares include all the time that the env takes.
    share = shares.get("env", 0.0) + shares.get("reset", 0.0)
    return rate / share if rate and share and plan.get("kind") == "inline" else None


def _bottleneck(shares: dict[str, float]) -> str:
    if not shares:
        return ""
    phase = max(shares.keys() & PHASES.keys(), key=shares.__getitem__)
    return f"{shares[phase]:.0%} of the time goes to {PHASES[phase].doing}: {PHASES[phase].remedy}."
