"""A policy that takes the expert's actions, for as long as its snapshot says so."""

from __future__ import annotations

from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.distribution import action_parts, in_policy_units
from outpace.nn.policy import Policy
from outpace.utils.jit import Array
from outpace_worker.spec import Spec


class ExpertPolicy:
    """With no policy of its own, it always follows the expert."""

    def __init__(self, spec: Spec, own: Policy | None) -> None:
        self.rnn_size = own.rnn_size if own else 0
        self._parts, self._own = action_parts(spec), own
        self._follows_expert = own is None

    def load(self, snapshot: Snapshot) -> None:
        if self._own:
            self._own.load(snapshot)
            self._follows_expert = snapshot.follows_expert

    def seed(self, seed: int) -> None:
        if self._own:
            self._own.seed(seed)

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        if self._own:
            actions = self._own.act(rollout, start, stop)  # It also writes the GRU's state.
        if self._follows_expert:
            actions = rollout.expert_actions[start:stop]
            rollout.actions[start:stop] = in_policy_units(self._parts, actions)
        return actions
