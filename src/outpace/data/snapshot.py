"""A policy's weights and statistics at one version. A learner hands these to the policy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from outpace.data.normalize import Normalizer
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

LEARNER_PREFIX = "learner"  # It begins the name of each weight that acting does not need.


class Opponent(NamedTuple):
    id: int  # Above zero.
    slots: tuple[bool, ...]  # The agents that it plays. In odd env instances it plays the others.
    snapshot: Snapshot


@dataclass(frozen=True)
class Snapshot:
    """The statistics are frozen with the weights, so that PPO's ratio is 1 at zero lag."""

    version: int
    weights: dict[str, Array]  # Named as in `TorchNetwork.state_dict()`, on both back ends.
    normalizer: Normalizer
    exploration_weights: dict[str, Array] = field(default_factory=dict)  # Noisy replacements.
    is_greedy: bool = False
    is_evaluating: bool = False  # False while the policy collects steps for training.
    has_correlated_noise: bool = False  # In time, on continuous actions.
    follows_expert: bool = False  # Then the expert's actions are taken in place of the policy's.
    policies: dict[str, Snapshot] = field(default_factory=dict)  # If it is several policies.
    opponent: Opponent | None = None

    def greedy(self) -> Snapshot:
        return self.for_evaluation(sample=False)

    def for_evaluation(self, sample: bool) -> Snapshot:
        plain = replace(
            self, exploration_weights={}, has_correlated_noise=False, follows_expert=False
        )
        policies = {name: own.for_evaluation(sample) for name, own in self.policies.items()}
        return replace(plain, is_greedy=not sample, is_evaluating=True, policies=policies)

    def for_acting(self) -> Snapshot:
        """A snapshot with only the weights that act, and with the noisy ones put in place."""
        weights = {k: v for k, v in self.weights.items() if not k.startswith(LEARNER_PREFIX)}
        policies = {name: own.for_acting() for name, own in self.policies.items()}
        weights |= self.exploration_weights
        return replace(self, weights=weights, exploration_weights={}, policies=policies)

    def for_spec(self, spec: Spec) -> Snapshot:
        """The same weights for an env with the same spaces, but perhaps other agents."""
        policies = {name: self.policies[name].for_spec(own) for name, own in spec.policies}
        return replace(self, normalizer=replace(self.normalizer, spec=spec), policies=policies)
