"""The description of a network, and what a collector needs from a policy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np

from outpace.config.algorithms import Algorithm
from outpace.config.schema import Settings
from outpace.data.normalize import critic_only_inputs
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.cnn import CnnLayers, board_layers, cnn_layers, grid_layers
from outpace.nn.grids import grid_columns
from outpace.nn.heads import Head
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class NetworkSpec:
    """An actor MLP and usually a critic MLP, on top of an optional shared encoder and GRU.

    The spec carries its algorithm, so a worker that receives it can act without the registry.
    """

    spec: Spec
    hidden: tuple[int, ...]
    encoder: Any = None  # The user's PyTorch module, or a callable that makes one.
    algorithm: Algorithm = field(default_factory=lambda: Settings().algorithm)
    rnn_size: int = 0  # The width of the GRU, or 0 if there is none.
    initial_std: float = Settings.initial_std
    cnn: str = Settings.cnn
    policies: dict[str, NetworkSpec] = field(default_factory=dict)  # If it is several networks.

    @classmethod
    def of(cls, spec: Spec, settings: Settings, encoder: Any) -> NetworkSpec:
        assert settings.hidden is not None
        policies = {n: cls.of(own, settings.for_policy(n), encoder) for n, own in spec.policies}
        memory = settings.memory_size if settings.recurrent else 0
        return cls(
            spec, settings.hidden, encoder, settings.algorithm,
            max((own.rnn_size for own in policies.values()), default=memory), settings.initial_std,
            settings.cnn, policies,
        )  # fmt: skip

    def with_encoder(self, encoder: Any) -> NetworkSpec:
        policies = {name: own.with_encoder(encoder) for name, own in self.policies.items()}
        return replace(self, encoder=encoder, policies=policies)

    def for_spec(self, spec: Spec) -> NetworkSpec:
        """The same networks for an env with the same spaces, but perhaps other agents."""
        policies = {name: self.policies[name].for_spec(own) for name, own in spec.policies}
        return replace(self, spec=spec, policies=policies)

    @cached_property
    def head(self) -> Head:
        head: Head = resolve_name(self.algorithm.head)(self.spec)
        return head

    @property
    def is_plain(self) -> bool:
        """Whether the network is only MLPs."""
        return self.can_compile and not self.cnns

    @property
    def can_compile(self) -> bool:
        if self.policies:
            return all(own.can_compile for own in self.policies.values())
        has_nature_cnn = self.spec.images and self.cnn == "nature"
        return self.encoder is None and not (has_nature_cnn or self.rnn_size or self.is_conditioned)

    @property
    def is_conditioned(self) -> bool:
        """Whether it reads sets of entities, or a goal. See `conditioning.py`."""
        return any(field.is_entities or field.is_goal for field in self.spec.observations)

    @cached_property
    def grids(self) -> list[Array]:
        """The input columns of the grids that get a CNN."""
        return grid_columns(self.spec) if self._has_own_cnns else []

    @cached_property
    def cnns(self) -> list[CnnLayers]:
        """For each image, and then each grid. The Nature CNN, which only PyTorch runs, has none."""
        images = self.spec.images if self._has_own_cnns else ()
        of_images = [cnn_layers(self.cnn, field, self.spec.frame_stack) for field in images]
        layers = board_layers if self.spec.is_turn_based else grid_layers
        return of_images + [layers(*columns.shape) for columns in self.grids]

    @cached_property
    def critic_only(self) -> Array:
        """The features that the actor and the memory do not see.

        Learning hides them, so their weights stay at zero, and acting needs to do nothing.
        """
        inputs = critic_only_inputs(self.spec)
        images = [field.is_critic_only for field in self.spec.images]
        if not self._has_own_cnns:
            if any(images):
                raise UsageError(
                    "An image can be critic_only with cnn=small or cnn=large, and no encoder."
                )
            # They come before the features of the user's encoder.
            return np.flatnonzero(inputs) if self.encoder is None else np.arange(inputs.sum())
        by_cnn = np.array(images + [inputs[columns.flat[0]] for columns in self.grids], bool)
        return np.flatnonzero(np.append(inputs, by_cnn.repeat([c.features for c in self.cnns])))

    @property
    def _has_own_cnns(self) -> bool:
        return self.encoder is None and self.cnn != "nature"

    @property
    def is_off_policy(self) -> bool:
        return self.algorithm.is_off_policy


class Policy(Protocol):
    """A policy keeps one random generator for each trajectory id."""

    rnn_size: int  # The width of the GRU state that it stores in each rollout row.

    def load(self, snapshot: Snapshot) -> None: ...

    def seed(self, seed: int) -> None: ...

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        """Write these rows' action, log-probability, policy version and GRU state.

        Returns the actions in the env's units. They are valid until the next call.
        """


class NetworkPolicy(Policy, Protocol):
    """A policy that is one network."""

    def outputs(self, rollout: Rollout, start: int, stop: int) -> Array:
        """What the actor gives its head for these rows. It changes no state."""

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        """These rows' state values, in the critic's units."""
