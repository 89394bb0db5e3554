"""A run's counters, which a checkpoint carries from one session to the next."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from outpace.data.episode import Episode
from outpace.run.learning_record import LearningRecord
from outpace.run.metrics import MAX_INFO_KEYS, policy_column, success_first, warn_of_unlogged
from outpace.run.phases import COLLECTION_PHASES

WINDOW = 100  # The number of recent episodes in each mean.
_TIMED_PHASES = (*COLLECTION_PHASES, "learning")


@dataclass
class Progress:
    plan: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    restarts: int = 0
    seconds: float = 0.0
    startup_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(_TIMED_PHASES, 0.0)
    )
    stopped_by: str | None = None
    cluster: dict[str, Any] | None = None  # The bottleneck report, if the last session used Ray.
    has_met_masks: bool = False  # Whether the env has given an action mask.
    learning: LearningRecord = field(default_factory=LearningRecord)
    expert_returns: list[float] = field(default_factory=list)  # Or else the demonstrations'.
    pretrained_at: int | None = None  # The step at which a policy that imitates began to play.
    imitation_weight: float = 0.0
    policies: dict[str, Progress] = field(default_factory=dict)  # If there are several.
    rating: float | None = None  # Set once self-play has begun.
    matches: list[list[float]] = field(default_factory=list)  # See `training/rating.py`.
    lessons: dict[str, int] = field(default_factory=dict)  # By the curriculum's parameter.
    lesson_returns: list[float] = field(default_factory=list)  # Since the last change of lesson.
    lesson_window: int = 0  # The most of those that any lesson needs.
    # These three lists cover the last `WINDOW` episodes.
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    infos: list[dict[str, float]] = field(default_factory=list)
    _has_warned = False  # Not a field, so it is not saved.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Progress:
        learning = LearningRecord(**data.get("learning", {}))  # Format 1 has none.
        policies = {name: cls.from_json(own) for name, own in data.get("policies", {}).items()}
        return cls(**{**data, "learning": learning, "policies": policies})

    def own_metrics(self) -> dict[str, float | None]:
        keys = "steps", "episodes", "mean_return", "mean_length"
        return {key: getattr(self, key) for key in keys}

    def optional_metrics(self) -> dict[str, float | None]:
        """Of the policies, self-play and the curriculum, if the run has them."""
        metrics: dict[str, float | None] = {} if self.rating is None else {"rating": self.rating}
        for name, own in self.policies.items():
            metrics |= {policy_column(name, key): x for key, x in own.own_metrics().items()}
        return metrics | {f"lesson/{name}": lesson for name, lesson in self.lessons.items()}

    def add_decision(self, kind: str, message: str) -> dict[str, Any]:
        """Record a decision at this step, and return it to be announced."""
        decision = {"kind": kind, "steps": self.steps, "message": message}
        self.learning.decisions.append(decision)
        return decision

    def add_episodes(self, episodes: list[Episode]) -> None:
        if episodes:
            self.episodes += len(episodes)
            _, returns, lengths, infos, *_ = zip(*episodes[-WINDOW:], strict=True)
            self.returns = [*self.returns, *returns][-WINDOW:]
            if self.lesson_window:
                self.lesson_returns += (episode.reward for episode in episodes)
                del self.lesson_returns[: -self.lesson_window]
            self.lengths = [*self.lengths, *lengths][-WINDOW:]
            self.infos = [*self.infos, *map(self._limit_keys, infos)][-WINDOW:]

    def _limit_keys(self, info: dict[str, float]) -> dict[str, float]:
        if len(info) <= MAX_INFO_KEYS:
            return info
        keys = success_first(info)
        if not self._has_warned:
            self._has_warned = True
            warn_of_unlogged(keys[MAX_INFO_KEYS:])
        return {key: info[key] for key in keys[:MAX_INFO_KEYS]}

    @property
    def mean_return(self) -> float | None:
        return _mean(self.returns)

    @property
    def mean_length(self) -> float | None:
        return _mean(self.lengths)

    @property
    def mean_info(self) -> dict[str, float]:
        """The mean of each `info` key, over the recent episodes that had that key."""
        values_by_key = defaultdict(list)
        for info in filter(None, self.infos):
            for key, value in info.items():
                values_by_key[key].append(value)
        return {key: sum(values) / len(values) for key, values in values_by_key.items()}


def _mean(values: list[float] | list[int]) -> float | None:
    return sum(values) / len(values) if values else None
