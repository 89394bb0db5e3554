"""All that the page says of one run, from the files in its folder."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from outpace.config.algorithms import NAMES
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.phases import PHASES
from outpace.viewer.history import History, Row, read_history
from outpace.viewer.mailbox import Mailbox
from outpace_worker.errors import OutpaceError

_CHARTED = ("steps", "seconds", "mean_return", "policy_loss", "value_loss", "policy_lag")
_TIMED = {phase: f"{phase}_seconds" for phase in PHASES if phase != "other"}
_COLUMNS = {*_CHARTED, *_TIMED.values(), "episodes", "restarts"}
_LATELY = 30.0  # Seconds.
_MOST_POINTS_OF_SPEED, _MOST_FAULTS = 120, 50
_VIDEO = re.compile(r"step-(\d+)\.mp4")


class WatchedRun:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name, self.mailbox = folder, name, Mailbox(folder.live)
        self._known: dict[Path, tuple[Any, Any]] = {}

    def status(self, seen: str) -> dict[str, Any]:
        """Its series are left out if they are those of the `seen` revision."""
        folder, pulse = self.folder, self.mailbox.pulse()
        history: History = self._read(folder.metrics, lambda path: read_history(path, _COLUMNS))
        entries = self._read(folder.journal, journal.read)
        summary, settings = self._read(folder.summary, _summary), self._settings()
        sessions = [entry for entry in entries if entry.get("event") == journal.SESSION]
        session = sessions[-1] if sessions else {}
        plan = session.get("plan") or summary.get("plan") or {}
        faults = [entry for entry in entries if entry.get("event") == journal.FAULT]
        last = history.latest[-1] if history.latest else {}
        rate, shares = _lately(history.latest, last.get("seconds", 0.0) - _LATELY)
        if rate is None and pulse and pulse["steps"]:  # The first update may be minutes away.
            rate = pulse["steps"] / max(pulse["seconds"], 1e-9)
        if summary:
            rate, shares = summary.get("steps_per_second"), summary.get("shares") or {}
        revision = f"{last.get('steps')}-{last.get('seconds')}"
        return {
            "name": self.name,
            "env": str(settings.get("env") or ""),
            "algo": NAMES.get(str(settings.get("algo"))),
            "state": "finished" if summary else "training" if pulse else "stopped",
            "stopped_by": summary.get("stopped_by"),
            "budget": {key: settings.get(key) for key in ("steps", "time")},
            "now": last | ({} if summary else pulse or {}) | {"steps_per_second": rate},
            "ceiling": plan.get("ceiling_steps_per_second") or _ceiling(plan, rate, shares),
            "shares": [(p, PHASES[p].doing, shares[p]) for p in PHASES if p in shares],
            "bottleneck": _bottleneck(shares),
            "plan": _plan_first(session.get("lines") or plan.get("reasons") or []),
            "copies": plan.get("envs") or 1,
            "session": session.get("time"),
            "faults": faults[: -_MOST_FAULTS - 1 : -1],
            "videos": self.videos(),
            "revision": revision,
            "series": None if revision == seen else _series(history.sample),
        }

    def videos(self) -> dict[str, int]:
        """Each file's name and step. A link could lead out of the run."""
        folder = self.folder.videos
        paths = [] if folder.is_symlink() else sorted(folder.glob("step-*.mp4"))
        matches = (_VIDEO.fullmatch(path.name) for path in paths if not path.is_symlink())
        return {match[0]: int(match[1]) for match in matches if match}

    def _settings(self) -> dict[str, Any]:
        try:
            return dict(self._read(self.folder.config, lambda _: self.folder.settings()))
        except OutpaceError:  # Someone is editing it, or has removed the run.
            return {}

    def _read(self, path: Path, reader: Callable[[Path], Any]) -> Any:
        """Again only when the file has changed."""
        try:
            found = path.stat()
            mark = found.st_ino, found.st_size, found.st_mtime_ns
        except OSError:
            mark = None
        if path not in self._known or self._known[path][0] != mark:
            self._known[path] = mark, reader(path)
        return self._known[path][1]


def _summary(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _plan_first(lines: list[str]) -> list[str]:
    """A session opens with the fields, and then the plan over its indented reasons."""
    plan = max((at for at, line in enumerate(lines) if not line.startswith(" ")), default=0)
    return [line.strip() for line in lines[plan:] + lines[:plan]]


def _lately(rows: list[Row], since: float) -> tuple[float | None, dict[str, float]]:
    """Steps a second, and each phase's share of the time, over at least the last row."""
    if not rows:
        return None, {}
    rows = [{"steps": 0.0, "seconds": 0.0}] * (len(rows) == 1) + rows
    first = max(0, sum(row["seconds"] <= since for row in rows[:-1]) - 1)
    seconds = max(rows[-1]["seconds"] - rows[first]["seconds"], 1e-9)
    spent = {p: sum(row.get(key, 0.0) for row in rows[first + 1 :]) for p, key in _TIMED.items()}
    spent["other"] = max(0.0, seconds - sum(spent.values()))
    shares = {phase: part / sum(spent.values()) for phase, part in spent.items()}
    return (rows[-1]["steps"] - rows[first]["steps"]) / seconds, shares


def _ceiling(plan: dict[str, Any], rate: float | None, shares: dict[str, float]) -> float | None:
    """Where the planner measured none. Only in one process is the env's share all of its time."""
    share = shares.get("env", 0.0) + shares.get("reset", 0.0)
    return rate / share if rate and share and plan.get("kind") == "inline" else None


def _bottleneck(shares: dict[str, float]) -> str:
    if not shares:
        return ""
    phase = max(shares.keys() & PHASES.keys(), key=shares.__getitem__)
    return f"{shares[phase]:.0%} of the time goes to {PHASES[phase].doing}: {PHASES[phase].remedy}."


def _series(rows: list[Row]) -> dict[str, list[float | None]]:
    series = {name: [row.get(name) for row in rows] for name in _CHARTED}
    # Over several rows, since with overlap the time of a single one says little.
    marks = rows[:: -(-len(rows) // _MOST_POINTS_OF_SPEED) or 1]
    pairs = [
        (a, b)
        for a, b in pairwise([{"steps": 0.0, "seconds": 0.0}, *marks])
        if b["seconds"] > a["seconds"]
    ]
    series["speed_seconds"] = [b["seconds"] for _, b in pairs]
    series["speed"] = [(b["steps"] - a["steps"]) / (b["seconds"] - a["seconds"]) for a, b in pairs]
    return series
