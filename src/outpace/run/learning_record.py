"""What a run knows about its own learning. A checkpoint carries it from one session to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

IMPROVING, CONVERGED, STALLED, TOO_EARLY = "improving", "converged", "stalled", "too_early"


@dataclass
class LearningRecord:
    state: str = TOO_EARLY
    measure: str = "return"  # What the state is about. In self-play it is the rating.
    findings: list[dict[str, str]] = field(default_factory=list)  # `kind`, `evidence` and `fix`.
    decisions: list[dict[str, Any]] = field(default_factory=list)  # `kind`, `steps` and `message`.

    # The evidence. Each curve is a list of blocks, as in `stalls/curve.py`.
    returns: list[list[float]] = field(default_factory=list)
    step_rewards: list[list[float]] = field(default_factory=list)
    # Until random play is measured at the end of a session, the first episodes stand in for it.
    random_returns: list[float] = field(default_factory=list)
    has_measured_random_play: bool = False
    step_cost: float = 0.0  # The negative reward that most of the first steps had, if any.
    last_paid_at: int = 0  # The step of the latest reward above that, or ending that stopped it.
    has_unpaid_ending: bool = False  # Whether, with no step cost, an ending has paid nothing.
    shortest_episode: int = 0
    longest_episode: int = 0

    # The effect of the decisions. None leaves a setting at its own value.
    gamma: float | None = None
    gae_lambda: float | None = None
    curiosity: float | None = None
    reward_offset: float = 0.0
    resets: int = 0  # Of env instances whose episodes did not end.
    last_reset_at: int = 0

    def last_decided_at(self, kind: str) -> int:
        """The step of the latest such decision, or 0 if there was none."""
        return max((each["steps"] for each in self.decisions if each["kind"] == kind), default=0)

    def summary(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "measure": self.measure,
            "random_return": fmean(self.random_returns) if self.random_returns else None,
            "is_random_return_measured": self.has_measured_random_play,
            "findings": self.findings,
            "decisions": self.decisions,
        }


def describe_decision(decision: dict[str, Any]) -> str:
    return f"Step {decision['steps']:,}: {decision['message']}"


def describe(learning: dict[str, Any]) -> list[str]:
    """The lines that the last printout and the live page show, from a `summary`."""
    measure = learning["measure"]
    verdict = {
        IMPROVING: f"Learning: the {measure} is still improving.",
        CONVERGED: f"Learning: the {measure} has converged.",
        STALLED: "Learning has stalled.",
        TOO_EARLY: "Learning: it is too early to tell.",
    }[learning["state"]]
    if learning["is_random_return_measured"]:
        verdict += f" Random play gets {learning['random_return']:,.6g}."
    elif learning["random_return"] is not None:
        verdict += f" The first, nearly random episodes got {learning['random_return']:,.6g}."
    return [verdict, *(f"{each['evidence']} {each['fix']}" for each in learning["findings"])]
