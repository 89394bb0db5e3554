"""A policy's weights and statistics at one version: what a learner hands to a policy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from outpace.data.normalize import Normalizer
from outpace.utils.jit import Array

EPSILON = 0.2  # When a trained Rainbow policy samples.

LEARNERS_OWN = "learner"  # Begins the names of the weights that a policy has no use for.


@dataclass(frozen=True)
class Snapshot:
    """Weights and the statistics that go with them. At zero lag the PPO ratio is therefore 1."""

    version: int
    weights: dict[str, Array]  # Named as in `TorchNetwork.state_dict()`, on both back ends.
    normalizer: Normalizer
    exploring: dict[str, Array] = field(default_factory=dict)  # Noisy ones, to act with instead.
    is_greedy: bool = False  # Whether to take the likeliest action.
    epsilon: float = 0.0  # How often Rainbow, which has no distribution, acts at random.

    def greedy(self) -> Snapshot:
        return self.for_playing(sample=False)

    def for_playing(self, sample: bool) -> Snapshot:
        return replace(self, exploring={}, is_greedy=not sample, epsilon=EPSILON * sample)

    def for_acting(self) -> Snapshot:
        own = {k: v for k, v in self.weights.items() if not k.startswith(LEARNERS_OWN)}
        return replace(self, weights=own | self.exploring, exploring={})
