"""Draw actions for a head, and write them to the rollout and in the env's units."""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.distribution import action_parts, sample_actions
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

_NO_GENERATORS = np.zeros(0, np.uint64)


class Sampler:
    def __init__(self, spec: Spec, trajectories: int, seed: int) -> None:
        self.parts = action_parts(spec)
        self.env_actions = np.zeros((trajectories, spec.action_size))
        self.is_evaluating = False  # As `Snapshot.is_evaluating`.
        self._log_std = np.zeros(spec.continuous_size, np.float32)
        self._version, self._is_greedy, self._has_correlated_noise = 0, False, False
        self.seed(seed)

    @property
    def generators(self) -> Array:
        return _NO_GENERATORS if self._is_greedy else self._generators

    @property
    def slow_noise(self) -> Array:
        return self._slow_noise if self._has_correlated_noise else self._slow_noise[:0]

    def seed(self, seed: int) -> None:
        # Each trajectory has a generator, so that its actions do not depend on how it is batched.
        trajectories = len(self.env_actions)
        self._generators = np.random.SeedSequence(seed).generate_state(trajectories, np.uint64)
        self._slow_noise = np.zeros((trajectories, len(self._log_std)))
        self._held_draws = np.zeros((trajectories, len(self.parts)))

    def load(self, snapshot: Snapshot) -> None:
        self._log_std[:] = snapshot.weights.get("log_std", 0)
        self._version, self._is_greedy = snapshot.version, snapshot.is_greedy
        self.is_evaluating = snapshot.is_evaluating
        self._has_correlated_noise = snapshot.has_correlated_noise

    def sample(
        self, means_and_logits: Array, rollout: Rollout, start: int, holds_ties: bool = False
    ) -> None:
        """Draw an allowed action for each row from `start` on. A greedy policy takes the mode.

        With `holds_ties`, a near tie is broken the same way for several steps of training.
        """
        held_draws = self._held_draws[: None if holds_ties and not self.is_evaluating else 0]
        sample_actions(
            means_and_logits, self._log_std, self.parts, self.generators, self.slow_noise,
            held_draws, self._version,
            rollout.table, rollout.actions, rollout.invalid_actions, start, self.env_actions,
        )  # fmt: skip

    def set_continuous_actions(self, actions: Array, rollout: Rollout, start: int) -> None:
        """Replace the continuous actions that `sample` drew. The bounds are -1 and 1."""
        rows, size = actions.shape
        rollout.actions[start : start + rows, :size] = actions
        parts = self.parts[:size]
        scaled = parts["centre"] + parts["half_range"] * actions
        scaled.clip(parts["low"], parts["high"], out=self.env_actions[:rows, :size])
