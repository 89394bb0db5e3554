"""Play whole episodes on any source of rollouts, and say how they went."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict, deque
from dataclasses import asdict, dataclass
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from outpace.collect.collector import RolloutSource
from outpace.data.episode import Episode
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.format import actions, counted
from outpace_worker.errors import OutpaceError, printable

MAX_STEPS = 30_000  # Just above the longest common time limit, Atari's 27,000.
_MOST_FRUITLESS = 3


class NoEpisodeEnds(OutpaceError):
    """Faults cut short every attempt, as they do when this very policy brings them on."""


@dataclass(frozen=True)
class Evaluation:
    """Each of `rows` is an episode: its `return`, `length`, `capped` and `info` numbers.

    With many agents, it is one agent's life in an episode.
    """

    mean_return: float
    std_return: float
    episodes: int
    rows: list[dict[str, Any]]
    sample: bool = False  # Whether its actions were sampled, and not the likeliest.

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        means = means_of(self)
        lines = [
            f"Return {self.mean_return:,.5g} (standard deviation {self.std_return:,.3g}) "
            f"over {counted(self.episodes, 'episode')} "
            f"of {means.pop('mean_length'):,.0f} steps on average, with {actions(self.sample)}."
        ]
        lines += [
            f"  {printable(k.removeprefix('info/'))}: {mean:.4g}" for k, mean in means.items()
        ]
        return "\n".join(lines)


class EvalSpec(NamedTuple):
    episodes: int
    seed: int
    max_steps: int = MAX_STEPS  # An episode is cut here.
    stride: int = 1  # Steps to ask for at a time.
    sample: bool = False


class Expected(NamedTuple):
    """Of an episode's return."""

    mean: float
    std: float

    @classmethod
    def of(cls, returns: list[float]) -> Expected:
        return cls(float(np.mean(returns)), float(np.std(returns)))

    def is_missed_by(self, evaluation: Evaluation) -> bool:
        """By more than a standard error, and more than rounding."""
        error = self.std / math.sqrt(len(evaluation.rows)) + 1e-9 * abs(self.mean)
        return evaluation.mean_return < self.mean - error


class Witness(Protocol):
    def start_afresh(self) -> None:
        """The copies have been reset."""

    def follow(self, rows: list[dict[str, Any]], trajectories: list[int]) -> None:
        """After each stride, with the rows that it added and the stream of each."""


def means_of(evaluation: Evaluation) -> dict[str, float]:
    """Of the episodes' lengths, and of each `info` number over those that had it."""
    rows = evaluation.rows
    means = {"mean_length": statistics.fmean(row["length"] for row in rows)}
    for key in dict.fromkeys(key for row in rows for key in row["info"]):
        values = (row["info"][key] for row in rows if key in row["info"])
        means[f"info/{key}"] = statistics.fmean(values)
    return means


def play(
    source: RolloutSource,
    instances: int,
    snapshot: Snapshot,
    match: EvalSpec,
    deadline: float = math.inf,
    witness: Witness | None = None,
) -> Evaluation | None:
    """None if the source is halted, or time runs out."""
    spec, fruitless = snapshot.normalizer.spec, 0
    tally = (_LifeTally if spec.is_endless else _Tally)(instances, spec.agents, match)
    for attempt in count():
        source.reset(match.seed + attempt)
        source.load(snapshot.for_playing(match.sample))
        tally.start_afresh()
        if witness:
            witness.start_afresh()
        restarts, owed, is_whole = source.restarts, tally.owed.sum(), True
        while tally.owed.any() and is_whole:
            rollout, episodes = source.collect(match.stride, deadline), source.take_episodes()
            if source.halt or perf_counter() > deadline:
                return None
            before = len(tally.rows)
            is_whole = source.restarts == restarts and tally.add(rollout, episodes)
            if witness:
                witness.follow(tally.rows[before:], tally.trajectories[before:])
        if not tally.owed.any():
            break
        fruitless = fruitless + 1 if tally.owed.sum() == owed else 0
        if fruitless == _MOST_FRUITLESS:
            raise NoEpisodeEnds(
                f"The env failed {fruitless} times in a row before an episode of evaluation "
                "could end. The warnings above give the causes."
            )
    returns = [row["return"] for row in tally.rows]
    mean, std = statistics.fmean(returns), statistics.pstdev(returns)
    return Evaluation(mean, std, match.episodes, tally.rows, match.sample)


def play_the_better_way(
    source: RolloutSource,
    instances: int,
    snapshot: Snapshot,
    match: EvalSpec,
    training: Expected | None,
    deadline: float = math.inf,
) -> Evaluation | None:
    """With the likeliest actions, unless those fall short of training and sampled ones do better.

    A policy may need its randomness, as when states that look alike need different actions.
    """
    likeliest = play(source, instances, snapshot, match, deadline)
    if not (likeliest and training and training.is_missed_by(likeliest)):
        return likeliest
    sampled = play(source, instances, snapshot, match._replace(sample=True), deadline)
    return sampled and max(likeliest, sampled, key=lambda each: each.mean_return)


class _Tally:
    """Each copy owes a fixed share of the episodes: the first to end would be the shortest ones."""

    def __init__(self, instances: int, agents: int, match: EvalSpec) -> None:
        self.rows: list[dict[str, Any]] = []
        self.trajectories: list[int] = []
        self.owed = np.array([len(x) for x in np.array_split(range(match.episodes), instances)])
        self._shape, self._max_steps = (instances, agents), match.max_steps
        self.start_afresh()

    def start_afresh(self) -> None:
        # By copy and seat: the life under way, and the steps since the copy's episode began.
        self._lengths, self._returns = np.zeros(self._shape, int), np.zeros(self._shape)
        self._played = np.zeros(self._shape, int)
        self._lives: list[list[tuple[int, Any]]] = [[] for _ in self.owed]  # Ended since then.

    def add(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        """False if an episode had to be cut, after which the copies must all start afresh."""
        steps = rollout.table[rollout.steps()]
        seats = np.unravel_index(steps["trajectory"], self._shape)
        for totals, gain in (
            (self._lengths, 1),
            (self._played, 1),
            (self._returns, steps["reward"]),
        ):
            np.add.at(totals, seats, gain)
        for episode in episodes:
            instance, seat = divmod(episode.trajectory, self._shape[1])
            self._lengths[instance, seat] -= episode.length
            self._returns[instance, seat] -= episode.reward
            self._note(
                episode.trajectory, episode.reward, episode.length, episode.info, capped=False
            )
            if episode.is_last:
                self._close(instance)
        overdue = np.flatnonzero((self._played.max(axis=1) >= self._max_steps) & (self.owed > 0))
        for instance in overdue.tolist():
            for seat in np.flatnonzero(self._lengths[instance]).tolist():
                reward, length = self._returns[instance, seat], self._lengths[instance, seat]
                self._note(
                    instance * self._shape[1] + seat, float(reward), int(length), {}, capped=True
                )
            self._close(instance)
        return not len(overdue)

    def _note(self, trajectory: int, reward: float, length: int, info: Any, capped: bool) -> None:
        life = {"return": reward, "length": length, "capped": capped, "info": info}
        self._lives[trajectory // self._shape[1]].append((trajectory, life))

    def _close(self, instance: int) -> None:
        if self.owed[instance]:
            self.owed[instance] -= 1
            self.trajectories += [trajectory for trajectory, _ in self._lives[instance]]
            self.rows += [life for _, life in self._lives[instance]]
        self._lives[instance], self._played[instance] = [], self._lengths[instance]


class _LifeTally:
    """In an endless scene each life is an episode, and those that count are the first to begin."""

    def __init__(self, instances: int, agents: int, match: EvalSpec) -> None:
        self.rows: list[dict[str, Any]] = []
        self.trajectories: list[int] = []
        self.owed = np.array([match.episodes])
        self._agents, self._max_steps = agents, match.max_steps
        self.start_afresh()

    def start_afresh(self) -> None:
        self._counted: dict[int, dict[str, Any]] = {}  # Those under way, by stream.
        self._has_capped = False

    def add(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        infos = defaultdict[int, deque[Any]](deque)
        for episode in episodes:
            infos[episode.trajectory].append(episode.info)
        table = rollout.table[: rollout.size]
        latest = dict(zip(table["trajectory"].tolist(), range(len(table)), strict=True))
        # A stream that its copy no longer speaks of has lost its life to a reset of the scene.
        heard = {trajectory // self._agents for trajectory in latest}
        for trajectory in self._counted.keys() - latest.keys():
            if trajectory // self._agents in heard:
                del self._counted[trajectory]
        for row in np.union1d(rollout.steps(), list(latest.values())).astype(int).tolist():
            step, trajectory = table[row], int(table[row]["trajectory"])
            if step["start"] and (trajectory in self._counted or len(self._counted) < self.owed[0]):
                self._counted[trajectory] = {"return": 0.0, "length": 0}
            if step["successor"] != NO_ROW:
                has_ended = step["terminated"] or step["truncated"]
                self._count(
                    trajectory, step["reward"], infos[trajectory].popleft() if has_ended else None
                )
        return bool(self._counted) or not self._has_capped  # No new life may ever begin.

    def _count(self, trajectory: int, reward: float, last_info: Any) -> None:
        if life := self._counted.get(trajectory):
            life["return"] += float(reward)
            life["length"] += 1
            if last_info is not None or life["length"] >= self._max_steps:
                del self._counted[trajectory]
                self.rows.append(life | {"capped": last_info is None, "info": last_info or {}})
                self.trajectories.append(trajectory)
                self.owed -= 1
                self._has_capped |= last_info is None
