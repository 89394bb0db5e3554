"""A policy's weights and statistics at one version. A learner hands these to the policy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from outpace.data.normalize import Normalizer
from outpace.utils.jit import Array

LEARNER_PREFIX = "learner"  # It begins the name of each weight that acting does not need.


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

    def greedy(self) -> Snapshot:
        return self.for_evaluation(sample=False)

    def for_evaluation(self, sample: bool) -> Snapshot:
        plain = replace(
            self, exploration_weights={}, has_correlated_noise=False, follows_expert=False
        )
        return replace(plain, is_greedy=not sample, is_evaluating=True)

    def for_acting(self) -> Snapshot:
        """A snapshot with only the weights that act, and with the noisy ones put in place."""
        weights = {k: v for k, v in self.weights.items() if not k.startswith(LEARNER_PREFIX)}
        return replace(self, weights=weights | self.exploration_weights, exploration_weights={})
