"""What a policy is to a collector, and what a learner hands to a policy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from outpace.jit import Array
from outpace.normalize import Normalizer
from outpace.rollout import Rollout
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class Network:
    """An actor and a critic, each an MLP, on top of a shared encoder if there is one."""

    spec: Spec
    hidden: tuple[int, ...]
    encoder: Any = None  # The user's torch module, or what makes it.

    @property
    def is_plain(self) -> bool:
        return self.encoder is None and not self.spec.images

    @property
    def outputs(self) -> int:
        """The actor gives a mean for each continuous action, then a logit for each choice."""
        return self.spec.continuous_size + sum(self.spec.branches)


@dataclass(frozen=True)
class Snapshot:
    """Weights and the statistics that go with them. At zero lag the PPO ratio is therefore 1."""

    version: int
    weights: dict[str, Array]  # Named as in `TorchNetwork.state_dict()`, on both back ends.
    normalizer: Normalizer


class Policy(Protocol):
    """Keeps what belongs to a stream, such as its random generator, by the stream's id."""

    def load(self, snapshot: Snapshot) -> None: ...

    def seed(self, seed: int) -> None: ...

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        """Write these rows' action, log-probability and version, honouring their masks.

        Returns the actions in the env's units, valid until the next call.
        """

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        """The critic's output for these rows, in normalised units."""
