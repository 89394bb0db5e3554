"""`--seeds N`: train a group of runs, which differ only in their seeds."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from outpace.config import files
from outpace.config.merge import LIMITS, has_limit, overlay
from outpace.config.schema import parse
from outpace.run import journal
from outpace.run.folder import RunFolder
from outpace.run.summary import FORMAT, Run
from outpace.utils.format import counted, duration
from outpace_worker.errors import UsageError


@dataclass(frozen=True)
class Group:
    """The runs of `seeds=N`. A `Group` can be used as the path of their folder."""

    path: Path
    runs: list[Run]
    is_interrupted: bool = False

    @property
    def stopped_by(self) -> str | None:
        return "signal" if self.is_interrupted else self.runs[-1].stopped_by

    def __fspath__(self) -> str:
        return str(self.path)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def to_json(self) -> str:
        runs = [json.loads(run.to_json()) for run in self.runs]
        data = {"run": str(self.path), "stopped_by": self.stopped_by, "runs": runs}
        return json.dumps({"format": FORMAT, **data}, indent=2)

    def __str__(self) -> str:
        lines = [
            f"{run.path.name}: {run.steps:,} steps in {duration(run.seconds)}, {_result(run)}."
            for run in self.runs
        ]
        returns = [r.mean_return for r in self.runs if r.mean_return is not None]
        are_comparable = not any(run.rating or run.policies for run in self.runs)
        if self.is_interrupted:
            lines.append("Interrupted. To go on, repeat the command with --resume and this --out.")
        elif are_comparable and len(returns) == len(self.runs):
            lines.append(
                f"Return over {counted(len(returns), 'seed')}: median {median(returns):,.5g}, "
                f"worst {min(returns):,.5g}."
            )
        return "\n".join([*lines, f"Saved in {self.path}"])


def open_group(user_settings: dict[str, Any], out: Any, resume: bool) -> RunFolder:
    """Check the group's folder before any seed trains."""
    group = RunFolder.new_for(user_settings.get("env")) if out is None else RunFolder(out)
    if group.holds_a_run():
        raise UsageError(f"{group.path} holds a single run. For --seeds, choose another --out.")
    if not (resume and any(group.path.glob("seed-*"))):
        group.refuse_if_occupied()
    return group


def settings_for(group: RunFolder, index: int, user_settings: dict[str, Any]) -> dict[str, Any]:
    """Every seed gets the first one's config, so that the planner's choices are made only once."""
    settings = {key: value for key, value in user_settings.items() if key != "seeds"}
    own, first = group.seed(index), group.seed(0)
    saved = own.settings() if own.holds_a_run() else _settings_at_start(first)
    if has_limit(settings):
        saved = {key: value for key, value in saved.items() if key not in LIMITS}
    if saved:
        settings.pop("policy_settings", None)  # The saved ones have their defaults filled in.
    first_seed = settings.get("seed", first.settings()["seed"] if first.holds_a_run() else 0)
    return overlay(saved, settings) | {"seed": first_seed + index}


def _settings_at_start(folder: RunFolder) -> dict[str, Any]:
    """Without what `resume --set` has changed in that one seed since."""
    if not folder.holds_a_run():
        return {}
    sessions = [each for each in journal.sessions(folder.journal) if "config" in each]
    return parse(files.load(sessions[0]["config"])) if sessions[1:] else folder.settings()


def _result(run: Run) -> str:
    if run.rating is not None:
        return f"rating {run.rating:,.0f}"
    named = {name: own["mean_return"] for name, own in run.policies.items()}
    returns = (named or {"return": run.mean_return}).items()
    return ", ".join(f"{name} {x:,.5g}" for name, x in returns if x is not None) or "no episode"
