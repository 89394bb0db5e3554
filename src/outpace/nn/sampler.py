"""Turn an actor's outputs into actions, whichever algorithm it belongs to."""

from __future__ import annotations

import numpy as np

from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn import heads
from outpace.nn.distribution import action_parts, sample
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array

_NO_GENERATORS = np.zeros(0, np.uint64)


class Sampler:
    def __init__(self, network: NetworkSpec, trajectories: int, seed: int) -> None:
        spec = network.spec
        self.parts = action_parts(spec)
        self.env_actions = np.zeros((trajectories, spec.action_size))
        self._algo, self._branches = network.algo, spec.branches
        self._log_std = np.zeros(spec.continuous_size, np.float32)
        self._version, self._is_greedy, self._epsilon = 0, False, 0.0
        self.seed(seed)

    @property
    def generators(self) -> Array:
        return _NO_GENERATORS if self._is_greedy else self._generators

    def seed(self, seed: int) -> None:
        # A generator for each stream, so that its actions do not depend on how it is batched.
        trajectories = len(self.env_actions)
        self._generators = np.random.SeedSequence(seed).generate_state(trajectories, np.uint64)

    def load(self, snapshot: Snapshot) -> None:
        self._log_std[:] = snapshot.weights.get("log_std", 0)
        self._version, self._is_greedy = snapshot.version, snapshot.is_greedy
        self._epsilon = snapshot.epsilon

    def __call__(self, outputs: Array, rollout: Rollout, start: int) -> Array:
        rows, env_actions = slice(start, start + len(outputs)), self.env_actions[: len(outputs)]
        if self._algo == "sac":
            self._sample(np.zeros(env_actions.shape, np.float32), rollout, start)  # The noise.
            rollout.actions[rows] = heads.squashed_actions(outputs, rollout.actions[rows])
            scaled = self.parts["centre"] + self.parts["reach"] * rollout.actions[rows]
            scaled.clip(self.parts["low"], self.parts["high"], out=env_actions)
        elif self._algo == "rainbow":
            made = heads.choices_made(*self._branches)
            is_best = heads.best_choices(outputs, rollout.invalid_actions[rows], made)
            others = heads.epsilon_logits(self._epsilon, self._branches)
            self._sample(np.where(is_best, 0, others).astype(np.float32), rollout, start)
        else:
            self._sample(outputs, rollout, start)
        return env_actions

    def _sample(self, outputs: Array, rollout: Rollout, start: int) -> None:
        sample(
            outputs, self._log_std, self.parts, self.generators, self._version,
            rollout.table, rollout.actions, rollout.invalid_actions, start, self.env_actions,
        )  # fmt: skip
