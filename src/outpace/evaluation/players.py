"""Who plays in an evaluation, and whose episodes count."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from outpace.algorithms.factory import cpu_backend
from outpace.collect.acting import policies_of
from outpace.collect.expert_policy import ExpertPolicy
from outpace.collect.several_policies import WithOpponents
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import Opponent, Snapshot
from outpace.evaluation.saved import SavedPolicies, require_policy
from outpace.nn.policy import NetworkSpec, Policy
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec


class Player(NamedTuple):
    network: NetworkSpec | None  # None for the env's expert.
    snapshot: Snapshot
    sample: bool = False

    @classmethod
    def of(cls, saved: SavedPolicies | None, spec: Spec, role: str) -> Player:
        if saved is None:
            return cls(None, Snapshot(0, {}, Normalizer.unknown(spec, enabled=False)))
        if problem := saved.network.spec.mismatch(spec):
            raise UsageError(
                f"The {role} does not fit this env: {problem}. Use one with its spaces."
            )
        return cls(saved.network.for_spec(spec), saved.snapshot.for_spec(spec), saved.sample)

    @property
    def rnn_size(self) -> int:
        return self.network.rnn_size if self.network else 0

    def policy(self, trajectories: int, seed: int) -> Policy:
        if self.network is None:
            return ExpertPolicy(self.snapshot.normalizer.spec, None)
        return policies_of(self.network, cpu_backend(self.network), "cpu", trajectories, seed)

    def policy_against(self, opponent: Player, trajectories: int, seed: int) -> Policy:
        spec, rnn_size = self.snapshot.normalizer.spec, max(self.rnn_size, opponent.rnn_size)
        own, theirs = self.policy(trajectories, seed), partial(opponent.policy, trajectories, seed)
        return WithOpponents(spec, own, theirs, trajectories, rnn_size)

    def snapshot_against(self, opponent: Player, own_slots: tuple[bool, ...]) -> Snapshot:
        theirs = opponent.snapshot.for_evaluation(opponent.sample)
        slots = tuple(not is_own for is_own in own_slots)
        return replace(self.snapshot, opponent=Opponent(1, slots, theirs))


def counted_slots(spec: Spec, policy: str | None, has_opponent: bool) -> list[tuple[bool, ...]]:
    """For each part of the evaluation, the agent slots whose episodes count."""
    if policy is not None:
        require_policy(spec, policy)
    if policy is not None and spec.policies:
        return [tuple(role.policy == policy for role in spec.roles)]
    if not has_opponent:
        return [(True,) * spec.agents]
    if spec.has_two_sides:
        return [tuple(role.side == side for role in spec.roles) for side in (0, 1)]
    raise UsageError(
        f"Say which policy meets the opponent: --policy {' or '.join(spec.policy_names)}."
        if spec.policies
        else "An opponent needs an env with two sides, and this one has none. Leave it out."
    )
