"""Play whole episodes on any source of rollouts, and say how they went."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from outpace.collect import Source
from outpace.jit import Array
from outpace.policies.contract import Snapshot
from outpace_worker.errors import printable

MAX_STEPS = 30_000  # Just above the longest common time limit, Atari's 27,000.


@dataclass(frozen=True)
class Evaluation:
    """Each of `rows` is an episode: its `return`, `length`, `capped` and `info` numbers."""

    mean_return: float
    std_return: float
    episodes: int
    rows: list[dict[str, Any]]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        means = means_of(self)
        lines = [
            f"Return {self.mean_return:,.5g} (standard deviation {self.std_return:,.3g}) "
            f"over {self.episodes} episodes of {means.pop('mean_length'):,.0f} steps on average."
        ]
        lines += [
            f"  {printable(k.removeprefix('info/'))}: {mean:.4g}" for k, mean in means.items()
        ]
        return "\n".join(lines)


class Match(NamedTuple):
    episodes: int
    seed: int
    max_steps: int = MAX_STEPS  # An episode is cut here.
    stride: int = 1  # Steps to ask for at a time.


def means_of(evaluation: Evaluation) -> dict[str, float]:
    """Of the episodes' lengths, and of each `info` number over those that had it."""
    rows = evaluation.rows
    means = {"mean_length": statistics.fmean(row["length"] for row in rows)}
    for key in dict.fromkeys(key for row in rows for key in row["info"]):
        values = (row["info"][key] for row in rows if key in row["info"])
        means[f"info/{key}"] = statistics.fmean(values)
    return means


def play(
    source: Source, streams: int, snapshot: Snapshot, match: Match, deadline: float = math.inf
) -> Evaluation | None:
    """With the likeliest actions. None if the source is halted, or time runs out."""
    rows: list[dict[str, Any]] = []
    # A fixed share for each stream: the first episodes to end would be the shortest ones.
    owed = np.array([len(share) for share in np.array_split(range(match.episodes), streams)])
    while len(rows) < match.episodes:
        source.reset(match.seed + len(rows))
        source.load(snapshot.greedy())
        if snapshot.normalizer.spec.is_scene:  # A seat may stay empty: the first to join count.
            owed[:] = 0
        rows += _until_cut(source, owed, match.episodes - len(rows), match, deadline)
        if source.halt or perf_counter() > deadline:
            return None
    returns = [row["return"] for row in rows]
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), len(rows), rows)


def _until_cut(
    source: Source, owed: Array, wanted: int, match: Match, deadline: float
) -> list[dict[str, Any]]:
    """It gives fewer than are wanted if one is cut or a copy is lost: all then start afresh."""
    rows: list[dict[str, Any]] = []
    lengths, returns = np.zeros(len(owed), int), np.zeros(len(owed))
    restarts = source.restarts

    def count(stream: int, reward: float, length: int, info: dict[str, float], cut: bool) -> None:
        if owed[stream]:
            owed[stream] -= 1
            rows.append({"return": reward, "length": length, "capped": cut, "info": info})

    while len(rows) < wanted and not source.halt and perf_counter() <= deadline:
        rollout = source.collect(match.stride, deadline)
        steps, episodes = rollout.table[rollout.steps()], source.take_episodes()
        if source.restarts > restarts:
            break
        np.add.at(owed, steps["stream"][steps["start"]][: wanted - len(rows) - owed.sum()], 1)
        np.add.at(lengths, steps["stream"], 1)
        np.add.at(returns, steps["stream"], steps["reward"])
        for episode in episodes:
            lengths[episode.stream] -= episode.length
            returns[episode.stream] -= episode.reward
            count(*episode, cut=False)
        if overdue := np.flatnonzero((lengths >= match.max_steps) & (owed > 0)).tolist():
            for stream in overdue:
                count(stream, float(returns[stream]), int(lengths[stream]), {}, cut=True)
            break
    return rows
