"""What a policy is to a collector, and what a learner hands to a policy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

from outpace.config.algorithms import OFF_POLICY
from outpace.config.schema import Settings
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

ATOMS = 51  # In each of Rainbow's distributions of returns.


@dataclass(frozen=True)
class NetworkSpec:
    """An actor and a critic, each an MLP, on top of a shared encoder and memory if there are any.

    Rainbow's actor is its critic too.
    """

    spec: Spec
    hidden: tuple[int, ...]
    encoder: Any = None  # The user's torch module, or what makes it.
    algo: str = "ppo"
    memory: int = 0  # The width of its GRU.

    @classmethod
    def of(cls, spec: Spec, settings: Settings, encoder: Any) -> NetworkSpec:
        assert settings.hidden is not None
        memory = settings.memory_size if settings.recurrent else 0
        return cls(spec, settings.hidden, encoder, settings.algo, memory)

    @property
    def is_plain(self) -> bool:
        return self.encoder is None and not self.spec.images and not self.memory

    @property
    def is_off_policy(self) -> bool:
        """Then its layers are normalised and rectified, and else they are tanh layers."""
        return self.algo in OFF_POLICY

    @property
    def log_stds(self) -> int:
        """Those that are weights of their own, and depend on no observation."""
        return 0 if self.is_off_policy else self.spec.continuous_size

    @property
    def outputs(self) -> int:
        """The actor's. On policy, a mean for each continuous action and a logit for each choice."""
        if self.algo == "rainbow":
            return (1 + math.prod(self.spec.branches)) * ATOMS
        return self.spec.continuous_size * (1 + (self.algo == "sac")) + sum(self.spec.branches)


class Policy(Protocol):
    """Keeps what belongs to a stream, such as its random generator, by the stream's id."""

    memory: int  # The width of the state that it keeps in a rollout's rows.

    def load(self, snapshot: Snapshot) -> None: ...

    def seed(self, seed: int) -> None: ...

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        """Write these rows' action, log-probability, version and memory.

        Returns the actions in the env's units, valid until the next call.
        """

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        """What the critic expects from these rows, in its own units."""
