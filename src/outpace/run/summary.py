"""A run's summary: the value that `train` returns, `summary.json`, and the final printout."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from outpace.run.checkpoints import Checkpoint
from outpace.run.learning_record import describe
from outpace.run.phases import PHASES
from outpace.run.progress import WINDOW, Progress
from outpace.utils.format import counted, duration, rate
from outpace_worker.errors import printable

FORMAT = 1
_BEST_FIELDS = ("steps", "mean_return", "is_evaluated")
STOP_REASONS = {
    "steps": "its steps were done",
    "time": "its time was up",
    "return": "it reached its target return",
    "signal": "it was interrupted",
    "callback": "its callback stopped it",
    "pruned": "the search pruned it",
    "error": "it failed",
}


@dataclass(frozen=True)
class Run:
    """The summary of a run, over all its sessions. A `Run` can be used as the run's path."""

    path: Path
    algo: str
    steps: int
    episodes: int
    seconds: float
    startup_seconds: float
    steps_per_second: float
    mean_return: float | None
    expert_return: float | None  # Or else the demonstrations'.
    rating: float | None  # In self-play.
    policies: dict[str, dict[str, Any]]  # If there are several.
    lessons: dict[str, int]
    info: dict[str, float]
    learning: dict[str, Any]
    stopped_by: str | None
    restarts: int
    plan: dict[str, Any]
    shares: dict[str, float]
    best: dict[str, Any] | None
    sample: bool
    cluster: dict[str, Any] | None

    @classmethod
    def _of(
        cls, path: Path, algo: str, progress: Progress, best: Checkpoint | None, sample: bool
    ) -> Run:
        seconds = progress.seconds or float("inf")
        shares = {phase: spent / seconds for phase, spent in progress.phase_seconds.items()}
        return cls(
            path=path,
            algo=algo,
            steps=progress.steps,
            episodes=progress.episodes,
            seconds=progress.seconds,
            startup_seconds=progress.startup_seconds,
            steps_per_second=progress.steps / seconds,
            mean_return=progress.mean_return,
            expert_return=fmean(progress.expert_returns) if progress.expert_returns else None,
            rating=progress.rating,
            policies={
                name: own.own_metrics()
                | {"learning": own.learning.summary(), "best": best and best.policies.get(name)}
                for name, own in progress.policies.items()
            },
            lessons=progress.lessons,
            info=progress.mean_info,
            learning=progress.learning.summary(),
            stopped_by=progress.stopped_by,
            restarts=progress.restarts,
            plan=progress.plan,
            shares=shares | {"other": max(0.0, 1 - sum(shares.values()))},
            best={key: getattr(best, key) for key in _BEST_FIELDS} if best else None,
            sample=sample,
            cluster=progress.cluster,
        )

    @classmethod
    def _from_json(cls, data: dict[str, Any]) -> Run:
        own = {key: value for key, value in data.items() if key not in ("format", "run")}
        return cls(Path(data["run"]), **own)

    def to_json(self) -> str:
        data = asdict(self)
        return json.dumps({"format": FORMAT, "run": str(data.pop("path")), **data}, indent=2)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        reason = STOP_REASONS[self.stopped_by or "error"]
        lines = [
            f"Trained for {self.steps:,} steps in {duration(self.seconds)} "
            f"({self.steps_per_second:,.0f} steps/s), until {reason}."
        ]
        if self.rating is not None:
            lines.append(f"Rating in self-play: {self.rating:,.0f}.")
        if self.policies and self.mean_return is not None:
            lines += [_describe_policy(name, own) for name, own in self.policies.items()]
        elif self.mean_return is None:
            lines.append(
                "No episode ended. Faults cut them short: the warnings above give the causes."
                if self.restarts
                else "No episode ended. Train for longer, or set max_episode_steps."
            )
        elif self.rating is None:
            numbers = "".join(f", {printable(k)} {v:.4g}" for k, v in list(self.info.items())[:4])
            episodes = counted(min(self.episodes, WINDOW), "episode")
            lines.append(f"Last {episodes}: return {self.mean_return:,.5g}{numbers}.")
        if self.expert_return is not None:
            lines.append(f"The expert's return: {self.expert_return:,.5g}.")
        verdict, *findings = describe(self.learning)
        lines += [verdict, *(f"  {finding}" for finding in findings)]
        if self.best and self.best["is_evaluated"] and not self.policies:
            lines.append(
                f"Best evaluation: return {self.best['mean_return']:,.5g}, at step "
                f"{self.best['steps']:,}. That policy is --checkpoint best."
            )
        if self.sample:
            lines.append("The saved policy samples its actions, as in training.")
        if self.restarts:
            lines.append(f"The env was restarted {counted(self.restarts, 'time')}.")
        if self.steps:
            ranked = sorted(self.shares, key=self.shares.__getitem__, reverse=True)
            shares = [f"  {self.shares[phase]:4.0%}  {PHASES[phase].doing}" for phase in ranked]
            shares[0] += f" ({PHASES[ranked[0]].remedy})"
            lines += ["Where the time went:", *shares]
        if self.cluster:
            lines.append(_cluster_bottleneck(self.cluster))
        return "\n".join([*lines, f"Saved in {self.path}"])


def read_summary(path: Path) -> dict[str, Any]:
    """It is empty if the run has not ended, or if the file is damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _describe_policy(name: str, own: dict[str, Any]) -> str:
    if own["mean_return"] is None:
        return f"{printable(name)}: no episode ended."
    episodes = counted(min(own["episodes"], WINDOW), "episode")
    return f"{printable(name)}, last {episodes}: return {own['mean_return']:,.5g}."


def _cluster_bottleneck(figures: dict[str, Any]) -> str:
    supply, demand = (
        rate(figures[f"{side}_steps_per_second"]) for side in ("simulators", "learner")
    )
    actors = f"{counted(figures['actors'], 'actor')} on {counted(figures['nodes'], 'node')}"
    if figures["limit"] == "network":
        return (
            f"The network is the limit: {actors} could give {supply} steps/s, and the learner "
            f"could take {demand}, but the actors mostly wait on round trips, which the shares "
            "above include. A larger rollout_steps needs fewer round trips."
        )
    if more := figures["more_actors"]:
        return (
            f"The simulators are the limit: {actors} can give {supply} steps/s, and the learner "
            f"could take {demand}. Up to {counted(more, 'more such actor')} would help."
        )
    return (
        f"The learner is the limit: it can take {demand} steps/s, and {actors} could give "
        f"{supply}. More actors would not help."
    )
