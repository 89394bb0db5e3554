"""The last few thousand steps, and what their rewards and actions show."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from outpace.data.rollout import Rollout
from outpace.nn.distribution import action_parts
from outpace.utils.jit import Array
from outpace_worker.envs.actions import UNBOUNDED
from outpace_worker.spec import Spec

_KEPT = 16_384
_MAX_VALUES = 256  # A wider observation or action is not kept.
_EXPLAINED = 0.01  # A reward is explained to within this share of the rewards' spread.


class Steps(NamedTuple):
    table: Array  # Rows of a rollout. Their links are not valid here.
    actions: Array
    vectors: Array


class RecentSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._parts: deque[Steps] = deque()
        self._size = 0

    def add(self, rollout: Rollout, rows: Array) -> None:
        columns = rollout.table, rollout.actions, rollout.observations.vector
        kept = (each[:, :0] if each[0].size > _MAX_VALUES else each for each in columns)
        self._parts.append(Steps(*(each.take(rows, axis=0) for each in kept)))
        self._size += len(rows)
        while self._size - len(self._parts[0].table) >= _KEPT:
            self._size -= len(self._parts.popleft().table)

    def __len__(self) -> int:
        return self._size

    def column(self, name: str) -> Array:
        return np.concatenate([part.table[name] for part in self._parts])

    def vectors(self) -> Array:
        return np.concatenate([part.vectors for part in self._parts])

    def actions(self) -> Array:
        return np.concatenate([part.actions for part in self._parts])

    def by_episode(self) -> tuple[Array, Array]:
        """An order that puts each episode's steps together, and where each episode begins in it."""
        trajectories = self.column("trajectory")
        order = np.argsort(trajectories, kind="stable")
        is_first = self.column("start")[order] | (np.diff(trajectories[order], prepend=-1) != 0)
        return order, np.flatnonzero(is_first)

    def share_off_median(self) -> float:
        """The share of steps whose reward is not the median one."""
        rewards = self.column("reward")
        return float(np.mean(rewards != np.median(rewards)))

    def eventful_share(self) -> float:
        """The share of steps whose reward is more than a constant minus a cost for acting."""
        rewards = self.column("reward")
        low, high = np.percentile(rewards, [5, 95])
        if low == high or not self.spec.continuous_size:
            return self.share_off_median()
        effort = np.abs(self._bounded_actions(clip=True))
        costs = np.stack([np.ones(len(rewards)), -effort.sum(1), -(effort**2).sum(1)], axis=1)
        is_usual = (low <= rewards) & (rewards <= high)
        weights = np.linalg.lstsq(costs[is_usual], rewards[is_usual], rcond=None)[0]
        weights[1:] = weights[1:].clip(0)  # A reward for acting is no cost.
        return float(np.mean(np.abs(costs @ weights - rewards) > _EXPLAINED * (high - low)))

    def share_at_bounds(self) -> float:
        """The share of continuous action values that were clipped, or nearly."""
        actions = self._bounded_actions(clip=False)
        return float(np.mean(np.abs(actions) > 0.99)) if actions.size else 0.0

    def _bounded_actions(self, clip: bool) -> Array:
        actions = self.actions()[:, : self.spec.continuous_size].astype(np.float64)
        parts = action_parts(self.spec)[: actions.shape[1]]
        is_bounded = np.maximum(np.abs(parts["low"]), np.abs(parts["high"])) < UNBOUNDED
        if clip:
            return np.where(is_bounded, actions.clip(-1, 1), actions)
        return np.asarray(actions[:, is_bounded])
