"""Act with several policies in one rollout: one for each kind of agent, and any opponents."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from outpace.data import policy_rows
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import Policy
from outpace.utils.jit import Array
from outpace_worker.envs.actions import idle_action
from outpace_worker.envs.policies import PolicyColumns, all_columns, columns_by_policy
from outpace_worker.spec import Spec


class _OnSomeRows:
    """Runs a policy on some of the rows that wait for an action."""

    def __init__(self, policy: Policy, columns: PolicyColumns, trajectories: int) -> None:
        self.policy, self.columns = policy, columns
        self._depth = max(columns.spec.frame_stack, 2 if policy.rnn_size else 1)
        self._own = Rollout(columns.spec, self._depth * trajectories, policy.rnn_size)

    def act(self, rollout: Rollout, rows: Array) -> Array:
        own, needed = self._own, rows
        if self._depth > 1:
            needed = np.unique(rollout.frames(rows, self._depth))  # The waiting rows come last.
        policy_rows.copy_observed(rollout, needed, self.columns, own)
        if self._depth > 1:
            policy_rows.link(own, needed)
        acted = slice(own.size - len(rows), own.size)
        actions = self.policy.act(own, acted.start, acted.stop)
        rollout.actions[rows[:, None], self.columns.actions] = own.actions[acted]
        for column in ("log_prob", "version"):
            rollout.table[column][rows] = own.table[column][acted]
        if width := self.policy.rnn_size:
            rollout.rnn_state[rows, :width] = own.rnn_state[acted]
        return actions


class SeveralPolicies:
    def __init__(self, spec: Spec, policies: dict[str, Policy], trajectories: int) -> None:
        self.rnn_size = max(policy.rnn_size for policy in policies.values())
        self._agents = spec.agents
        self._parts = [
            _OnSomeRows(policies[columns.name], columns, trajectories)
            for columns in columns_by_policy(spec)
        ]
        self._actions = np.tile(idle_action(spec), (trajectories, 1))

    def load(self, snapshot: Snapshot) -> None:
        for part in self._parts:
            part.policy.load(snapshot.policies[part.columns.name])

    def seed(self, seed: int) -> None:
        for part in self._parts:
            part.policy.seed(seed)

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        slots = rollout.table["trajectory"][start:stop] % self._agents
        for part in self._parts:
            (own,) = part.columns.slots[slots].nonzero()
            if len(own) or start == stop:  # With no rows at all, it is being warmed up.
                self._actions[own[:, None], part.columns.actions] = part.act(rollout, start + own)
        return self._actions[: stop - start]


class WithOpponents:
    """Gives some agents to the opponent that the snapshot names, from their next episode on.

    The version of an opponent's step is minus its id.
    """

    def __init__(
        self, spec: Spec, own: Policy, make_opponent: Callable[[], Policy], trajectories: int,
        rnn_size: int,
    ) -> None:  # fmt: skip
        """`rnn_size` is the largest of any of the policies."""
        self.rnn_size = rnn_size
        self._own, self._make_opponent = own, make_opponent
        self._columns = all_columns(spec)
        self._own_part = _OnSomeRows(own, self._columns, trajectories)
        self._opponents: dict[int, _OnSomeRows] = {}  # By id.
        # For each trajectory, the id of the opponent that plays it, or 0.
        self._playing, self._next = np.zeros((2, trajectories), np.int64)
        self._has_opponents = False

    def load(self, snapshot: Snapshot) -> None:
        self._own.load(snapshot)
        self._next[:] = 0
        if opponent := snapshot.opponent:
            slots = np.array(opponent.slots)
            self._next[:] = opponent.id * np.resize(np.r_[slots, ~slots], len(self._next))
            if opponent.id not in self._opponents:
                self._opponents[opponent.id] = self._unused_opponent()
                self._opponents[opponent.id].policy.load(opponent.snapshot)
        self._has_opponents = bool(opponent or self._playing.any())

    def seed(self, seed: int) -> None:
        self._own.seed(seed)

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        if self._own.rnn_size == self.rnn_size:
            actions = self._own.act(rollout, start, stop)  # For all rows, which is quicker.
        else:
            actions = self._own_part.act(rollout, np.arange(start, stop))
        if not self._has_opponents:
            return actions
        trajectories = rollout.table["trajectory"][start:stop]
        starting = trajectories[rollout.table["start"][start:stop]]
        self._playing[starting] = self._next[starting]
        ids, actions = self._playing[trajectories], actions.copy()
        for opponent in set(ids.tolist()) - {0}:
            (own,) = (ids == opponent).nonzero()
            actions[own] = self._opponents[opponent].act(rollout, start + own)
            rollout.table["version"][start + own] = -opponent
        return actions

    def _unused_opponent(self) -> _OnSomeRows:
        for unused in self._opponents.keys() - set(self._playing.tolist()):
            return self._opponents.pop(unused)
        return _OnSomeRows(self._make_opponent(), self._columns, len(self._playing))
