"""Run whole episodes on any rollout source, and summarise them."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from outpace.collect.collector import RolloutSource
from outpace.data.snapshot import Snapshot
from outpace.evaluation.counting import EndlessEnvCounter, EpisodeCounter
from outpace.utils.format import actions, counted
from outpace_worker.errors import OutpaceError, printable

MAX_STEPS = 30_000  # Just above the longest common time limit, Atari's 27,000.
_MAX_FAILED_ATTEMPTS = 3


class NoEpisodeEnds(OutpaceError):
    """The env failed in every attempt, which happens when the policy's own actions crash it."""


@dataclass(frozen=True)
class Evaluation:
    """Each of `rows` is an episode: its `return`, `length`, `capped`, `seed` and `info` numbers.

    In a multi-agent env, each agent's episode has its own row, with its `agent` and `policy`.
    """

    mean_return: float
    std_return: float
    episodes: int
    rows: list[dict[str, Any]]
    sample: bool = False  # Whether a policy's actions were sampled, or greedy.
    is_expert: bool = False
    # If the rows are of several policies, each one's `mean_return` and `std_return`.
    policies: dict[str, dict[str, float]] = field(default_factory=dict)
    # Against an opponent, the shares of the games.
    won: float | None = None
    drawn: float | None = None
    lost: float | None = None

    @classmethod
    def of(cls, rows: list[dict[str, Any]], episodes: int, sample: bool) -> Evaluation:
        def moments(own: Iterable[dict[str, Any]]) -> dict[str, float]:
            returns = [row["return"] for row in own]
            return {
                "mean_return": statistics.fmean(returns),
                "std_return": statistics.pstdev(returns),
            }

        names = dict.fromkeys(row["policy"] for row in rows if "policy" in row)
        policies = {n: moments(row for row in rows if row["policy"] == n) for n in names}
        mean, std = moments(rows).values()
        return cls(mean, std, episodes, rows, sample, policies=policies)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        means = means_of(self)
        chosen = "the expert's actions" if self.is_expert else actions(self.sample)
        lines = [
            f"Return {self.mean_return:,.5g} (standard deviation {self.std_return:,.3g}) "
            f"over {counted(self.episodes, 'episode')} "
            f"of {means.pop('mean_length'):,.0f} steps on average, with {chosen}."
        ]
        if len(self.policies) > 1:  # Their mean would say nothing.
            lines = [f"Over {counted(self.episodes, 'episode')}, with {chosen}:"] + [
                f"  {printable(name)}: return {own['mean_return']:,.5g} "
                f"(standard deviation {own['std_return']:,.3g})"
                for name, own in self.policies.items()
            ]
        if self.won is not None:
            lines.append(f"Won {self.won:.1%}, drew {self.drawn:.1%} and lost {self.lost:.1%}.")
        for key, mean in means.items():
            lines.append(f"  {printable(key.removeprefix('info/'))}: {mean:.4g}")
        return "\n".join(lines)


class EvalSpec(NamedTuple):
    episodes: int
    seed: int
    max_steps: int = MAX_STEPS  # An episode is cut at this length.
    rollout_steps: int = 1  # Steps to collect at a time.
    sample: bool = False
    seeds_every_episode: bool = False  # Whether the source's envs do.
    counted: tuple[bool, ...] = ()  # The agent slots whose episodes count. Empty means all.


class ReturnStats(NamedTuple):
    """The mean and standard deviation of training's episode returns."""

    mean: float
    std: float

    @classmethod
    def of(cls, returns: list[float]) -> ReturnStats:
        return cls(float(np.mean(returns)), float(np.std(returns)))

    def is_clearly_above(self, evaluation: Evaluation) -> bool:
        """Return whether the evaluation is worse by more than a standard error and rounding."""
        margin = self.std / math.sqrt(len(evaluation.rows)) + 1e-9 * abs(self.mean)
        return evaluation.mean_return < self.mean - margin


class EvalObserver(Protocol):
    def on_reset(self) -> None:
        """Called after all env instances have been reset."""

    def on_rollout(self, rows: list[dict[str, Any]], trajectories: list[int]) -> None:
        """Called after each rollout, with the rows that it added and the trajectory of each."""


def means_of(evaluation: Evaluation) -> dict[str, float]:
    """Return the mean length, and the mean of each `info` number over the episodes that had it."""
    rows = evaluation.rows
    means = {"mean_length": statistics.fmean(row["length"] for row in rows)}
    for key in dict.fromkeys(key for row in rows for key in row["info"]):
        values = (row["info"][key] for row in rows if key in row["info"])
        means[f"info/{key}"] = statistics.fmean(values)
    return means


@contextmanager
def uncounted_steps(source: RolloutSource) -> Iterator[None]:
    """Keep an evaluation on training's envs out of the run's step count."""
    training_steps = source.steps
    try:
        yield
    finally:
        source.steps = training_steps


def run_episodes(
    source: RolloutSource,
    instances: int,
    snapshot: Snapshot,
    eval_spec: EvalSpec,
    deadline: float = math.inf,
) -> Evaluation | None:
    """Evaluate `snapshot`. Return None if the source is halted, or the deadline passes."""
    played = play(source, instances, snapshot, eval_spec, deadline)
    return played and Evaluation.of(played.rows, eval_spec.episodes, eval_spec.sample)


class Played(NamedTuple):
    rows: list[dict[str, Any]]
    margins: list[float]  # For each game: above zero if the counted agents won it.


def play(
    source: RolloutSource,
    instances: int,
    snapshot: Snapshot,
    eval_spec: EvalSpec,
    deadline: float = math.inf,
    observer: EvalObserver | None = None,
) -> Played | None:
    """After a fault or a capped episode, all env instances are reset for another attempt."""
    spec, failed_attempts = snapshot.normalizer.spec, 0
    counter_class = EndlessEnvCounter if spec.is_endless else EpisodeCounter
    slots = np.array(eval_spec.counted or [True] * spec.agents)
    counter = counter_class(instances, spec, slots, eval_spec.episodes, eval_spec.max_steps)
    for attempt in itertools.count():
        # The next episode keeps its seed, whether or not this policy's last one was capped.
        seed = counter.seeds[0] if counter.seeds else eval_spec.seed + attempt
        source.reset(seed)
        source.load(snapshot.for_evaluation(eval_spec.sample))
        counter.reset(seed if eval_spec.seeds_every_episode else None)
        if observer:
            observer.on_reset()
        restarts, remaining_before, can_continue = source.restarts, counter.remaining, True
        while counter.remaining and can_continue:
            rollout = source.collect(eval_spec.rollout_steps, deadline)
            episodes = source.take_episodes()
            if source.halt or perf_counter() > deadline:
                return None
            first_new = len(counter.rows)
            can_continue = source.restarts == restarts and counter.add(rollout, episodes)
            if observer:
                observer.on_rollout(counter.rows[first_new:], counter.trajectories[first_new:])
        if not counter.remaining:
            break
        failed_attempts = failed_attempts + 1 if counter.remaining == remaining_before else 0
        if failed_attempts == _MAX_FAILED_ATTEMPTS:
            raise NoEpisodeEnds(
                f"The env failed {failed_attempts} times in a row before an evaluation episode "
                "could end. The warnings above give the causes."
            )
    for row, trajectory in zip(counter.rows, counter.trajectories, strict=True):
        if spec.is_multi_agent:
            role = spec.roles[slot := trajectory % spec.agents]
            row["agent"] = role.name or f"slot {slot}"
            row |= {"policy": role.policy} if spec.policies else {}
    return Played(counter.rows, counter.margins)


def run_greedy_or_sampled(
    source: RolloutSource,
    instances: int,
    snapshot: Snapshot,
    eval_spec: EvalSpec,
    training: ReturnStats | None,
    deadline: float = math.inf,
) -> Evaluation | None:
    """Evaluate greedy actions. If they do worse than training, try sampling, and keep the better.

    A policy may need its randomness, such as when states that look alike need different actions.
    """
    greedy = run_episodes(source, instances, snapshot, eval_spec, deadline)
    if greedy is None or training is None or not training.is_clearly_above(greedy):
        return greedy
    sampled = run_episodes(source, instances, snapshot, eval_spec._replace(sample=True), deadline)
    if sampled is None:
        return None
    return sampled if sampled.mean_return > greedy.mean_return else greedy
