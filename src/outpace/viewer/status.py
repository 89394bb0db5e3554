"""Read a run's status for the page from the files in its folder."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from outpace.config import algorithms
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.learning_record import describe, describe_decision
from outpace.run.metrics import policy_column
from outpace.run.phases import PHASES
from outpace.viewer.history import History, Row, read_history
from outpace.viewer.mailbox import Mailbox
from outpace_worker.errors import OutpaceError

_CHART_COLUMNS = ("steps", "seconds", "mean_return", "policy_loss", "value_loss", "policy_lag")
_PHASE_COLUMNS = {phase: f"{phase}_seconds" for phase in PHASES if phase != "other"}
_COLUMNS = {*_CHART_COLUMNS, *_PHASE_COLUMNS.values(), "episodes", "restarts"}
_RECENT_SECONDS = 30.0
_MAX_SPEED_POINTS, _MAX_FAULTS = 120, 50
_START_ROW = {"steps": 0.0, "seconds": 0.0}
_VIDEO_NAME = re.compile(r"step-(\d+)\.mp4")


class WatchedRun:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name, self.mailbox = folder, name, Mailbox(folder.live)
        self._cache: dict[Path, tuple[Any, Any]] = {}

    def status(self, known_revision: str) -> dict[str, Any]:
        """Return the run's status, without its chart series if the page has this revision."""
        folder, heartbeat = self.folder, self.mailbox.read_heartbeat()
        entries = self._read(folder.journal, journal.read)
        summary, settings = self._read(folder.summary, _read_summary), self._settings()
        sessions = [entry for entry in entries if entry.get("event") == journal.SESSION]
        session = sessions[-1] if sessions else {}
        curves = _own_curves(session)
        history: History = self._read(
            folder.metrics, lambda path: read_history(path, _COLUMNS | curves.keys())
        )
        plan = session.get("plan") or summary.get("plan") or {}
        faults = [entry for entry in entries if entry.get("event") == journal.FAULT]
        last = history.latest[-1] if history.latest else {}
        rate, shares = _recent_speed(history.latest, last.get("seconds", 0.0) - _RECENT_SECONDS)
        # The first update may be minutes away.
        if rate is None and heartbeat and heartbeat["steps"]:
            rate = heartbeat["steps"] / max(heartbeat["seconds"], 1e-9)
        if summary:
            rate, shares = summary.get("steps_per_second"), summary.get("shares") or {}
        revision = f"{last.get('steps')}-{last.get('seconds')}"
        state = "finished" if summary else "training" if heartbeat else "stopped"
        position = dict(heartbeat) if heartbeat and not summary else {}
        learning = position.pop("learning", None) or summary.get("learning")
        algo = str(settings.get("algo"))
        return {
            "name": self.name,
            "env": str(settings.get("env") or ""),
            "algo": algorithms.get(algo).title if algo in algorithms.REGISTRY else None,
            "state": state,
            "stopped_by": summary.get("stopped_by"),
            "budget": {key: settings.get(key) for key in ("steps", "time")},
            "now": last | position | {"steps_per_second": rate},
            "learning": _learning(learning) if learning else None,
            "ceiling": _ceiling(plan, rate, shares),
            "shares": [(p, PHASES[p].doing, shares[p]) for p in PHASES if p in shares],
            "bottleneck": _bottleneck(shares),
            "plan": _plan_first(session.get("lines") or plan.get("reasons") or []),
            "instances": plan.get("envs") or 1,
            "session": session.get("time"),
            "faults": faults[::-1][:_MAX_FAULTS],
            "videos": self.videos(),
            "revision": revision,
            "series": None if revision == known_revision else _series(history.sample, curves),
            "curves": curves,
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


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _own_curves(session: dict[str, Any]) -> dict[str, str]:
    """By column, the title of each curve that says more about this run than its mean return."""
    curves = {"rating": "Rating"} if session.get("has_rating") else {}
    return curves | {
        policy_column(name, "mean_return"): name for name in session.get("policies", ())
    }


def _learning(learning: dict[str, Any]) -> dict[str, Any]:
    decisions = [describe_decision(each) for each in learning["decisions"]]
    return {"state": learning["state"], "lines": describe(learning) + decisions[::-1]}


def _plan_first(lines: list[str]) -> list[str]:
    """Move the plan and its indented reasons, which end a session's banner, to the front."""
    plan = max((i for i, line in enumerate(lines) if not line.startswith(" ")), default=0)
    return [line.strip() for line in lines[plan:] + lines[:plan]]


def _recent_speed(rows: list[Row], since: float) -> tuple[float | None, dict[str, float]]:
    """Return steps/s and each phase's share of the time after `since`, or over the last row."""
    if not rows:
        return None, {}
    if len(rows) == 1:
        rows = [_START_ROW, *rows]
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


def _series(rows: list[Row], curves: dict[str, str]) -> dict[str, list[float | None]]:
    series = {name: [row.get(name) for row in rows] for name in (*_CHART_COLUMNS, *curves)}
    # Measure speed over several rows, since with overlap the duration of one row is noisy.
    stride = max(1, math.ceil(len(rows) / _MAX_SPEED_POINTS))
    points = [_START_ROW, *rows[::stride]]
    pairs = [(a, b) for a, b in pairwise(points) if b["seconds"] > a["seconds"]]
    series["speed_seconds"] = [b["seconds"] for _, b in pairs]
    series["speed"] = [(b["steps"] - a["steps"]) / (b["seconds"] - a["seconds"]) for a, b in pairs]
    return series
