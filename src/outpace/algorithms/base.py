"""What the training loop needs from a learner."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array
from outpace_worker.errors import OutpaceError


class Adjustments(NamedTuple):
    """The settings that may change during a run, to get out of a stall."""

    gamma: float
    gae_lambda: float
    curiosity: float
    reward_offset: float  # It is subtracted from every reward.
    has_correlated_noise: bool


class ImitationStage(NamedTuple):
    weight: float = 0.0  # Of the expert's actions. At 1, rewards hardly move the actor.
    expert_plays: bool = False
    is_critic_new: bool = False  # It has had too few steps to judge a clone's actions.


class RolloutLearner(Protocol):
    def observe(self, rollout: Rollout) -> None:
        """Receive a rollout. The caller must not change it until `step` has returned."""

    def step(self, rate_scale: float) -> dict[str, float]:
        """Run one update with the learning rate times `rate_scale`, and return its metrics."""

    def snapshot(self) -> Snapshot:
        """A copy of the policy, which later updates do not change."""

    def state(self) -> dict[str, Array]:
        """What `restore` needs besides a snapshot, such as the optimiser's state."""

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        """Continue from a snapshot. If `state` is None, start with a new optimiser."""


class Learner(RolloutLearner, Protocol):
    """The learner of one policy."""

    def adjust(self, adjustments: Adjustments) -> None:
        """Use these values from the next rollout on."""

    def imitate(self, stage: ImitationStage) -> None:
        """Use these values from the next rollout on."""

    def add_demonstrations(self, rollouts: list[Rollout], has_rewards: bool, is_new: bool) -> None:
        """`is_new` is false if the normaliser has seen them in an earlier session."""

    def pretrain(self, gradient_steps: int) -> None:
        """Learn from the demonstrations and the expert's steps, with no new rollout."""


class Backend(Protocol):
    """The networks and their optimiser. On-policy and off-policy back ends add to this."""

    def weights(self) -> dict[str, Array]: ...

    def optimizer_state(self) -> dict[str, Array]:
        """It includes Adam's "steps", and "mean.NAME" and "square.NAME" for each weight."""

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None: ...

    def close(self) -> None: ...


def require_finite(metrics: Array) -> Array:
    if not np.isfinite(metrics).all():
        raise OutpaceError(
            "Learning diverged: a loss or a gradient is no longer finite. Lower learning_rate."
        )
    return metrics
