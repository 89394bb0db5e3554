"""What SAC and Rainbow share: keep every step, and learn from samples for as long as is free."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from outpace.algorithms.base import require_finite
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.replay import Replay
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array
from outpace.utils.machine import Cores
from outpace_worker.envs.hindsight import goal_spans

_IMPORTANCE_EXPONENT = 0.5  # How far the bias of prioritised draws is undone.
_LEAST_ERROR = 1e-6  # So that every step can be drawn again.


@dataclass(frozen=True)
class OffPolicyConfig:
    learning_rate: float
    gamma: float
    n_step: int
    minibatch: int
    learning_starts: int
    reward_clip: float | None
    update_ratios: tuple[float, float]  # Gradient steps for each step: the least and the most.


class Minibatch(NamedTuple):
    weight: Array  # They add up to 1.
    reward: Array  # In the critic's units.
    discount: Array
    action: Array
    invalid_actions: Array
    before: list[Array]  # The normalised vector, and then the frames.
    after: list[Array]


class Backend(Protocol):
    """An algorithm's networks, with their optimiser."""

    metrics: tuple[str, ...]
    largest_value: float  # What the largest return so far is, in the critic's units.
    priority_exponent: float  # Zero draws every step alike.

    def use(self, normalizer: Normalizer, rate: float) -> None: ...

    def fit(self, batch: Minibatch, rng: np.random.Generator) -> tuple[Array, Array]:
        """One gradient step. Returns its metrics, and each sample's error."""

    def weights(self) -> dict[str, Array]: ...

    def exploring(self, weights: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """What takes the place of some of these weights while collecting."""

    def optimizer_state(self) -> dict[str, Array]: ...

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None: ...

    def close(self) -> None: ...


class OffPolicy:
    def __init__(
        self,
        config: OffPolicyConfig,
        backend: Backend,
        replay: Replay,
        normalizer: Normalizer,
        seed: int,
        cores: Cores,
    ) -> None:
        self._config = config
        self._backend = backend
        self._replay = replay
        self._normalizer = normalizer
        self._seed = seed
        self._cores = cores
        self._version = 0
        self._outliers = Outliers(normalizer.spec, config.reward_clip)
        self._new_steps, self._lag = 0, 0.0
        self._owed = 0.0  # Gradient steps, and what is left of one.
        self._earned: dict[int, float] = {}  # By each stream in its episode, discounted.

    def observe(self, rollout: Rollout) -> None:
        rows = rollout.steps()
        self._replay.add(rollout)
        self._new_steps += len(rows)
        self._lag = float(np.mean(self._version - rollout["version"][rows]))
        normalizer = self._outliers.update(self._normalizer, rollout, rows)
        if not normalizer.moments["returns"].count:  # The unit is to be found afresh.
            self._earned.clear()
        if rollout.spec.has_goals:  # What was achieved will be shown as what was desired.
            achieved, desired = goal_spans(rollout.spec)
            relabelled = self._outliers.left_out_of(rollout.observations.vector[rows])
            relabelled[:, desired] = relabelled[:, achieved]
            normalizer = normalizer.seeing_vectors(relabelled)
        unit = self._largest_return(rollout, rows) / self._backend.largest_value
        self._normalizer = normalizer.with_unit_of_at_least(unit)

    def step(self, rate_scale: float) -> dict[str, float]:
        config, backend = self._config, self._backend
        steps, self._new_steps, rate = self._new_steps, 0, config.learning_rate * rate_scale
        rng = np.random.default_rng([self._seed, self._version])
        fitted: list[Array] = []
        if self._has_begun:
            least, most = (self._owed + ratio * steps for ratio in config.update_ratios)
            backend.use(self._normalizer, rate)
            # The cores are all ours only once collection has nothing left to do but wait.
            while len(fitted) + 1 <= (least if self._cores.are_all_free else most):
                fitted.append(self._gradient_step(rng))
            self._owed = max(0.0, least - len(fitted))
        self._version += 1
        means = np.mean(fitted, axis=0).tolist() if fitted else ()
        return dict(zip(backend.metrics, means, strict=False)) | {
            "update_ratio": len(fitted) / steps,
            "replay_size": len(self._replay),
            "learning_rate": rate,
            "policy_lag": self._lag,
        }

    def snapshot(self) -> Snapshot:
        weights = self._backend.weights()
        rng = np.random.default_rng([self._seed, self._version, 1])
        exploring = self._backend.exploring(weights, rng) if self._has_begun else {}
        return Snapshot(self._version, weights, self._normalizer, exploring)

    def state(self) -> dict[str, Array]:
        return self._backend.optimizer_state() | self._outliers.state()

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version

    @property
    def _has_begun(self) -> bool:
        """Until then a new policy acts at random."""
        is_enough = self._replay.steps >= self._config.learning_starts
        is_full = len(self._replay) == self._replay.capacity
        return (is_enough or is_full) and self._replay.has_a_step

    def _gradient_step(self, rng: np.random.Generator) -> Array:
        config, normalizer = self._config, self._normalizer
        # No reward in the unit is over twice the largest return, so this only limits outliers.
        largest_return = normalizer.return_scale[1] * self._backend.largest_value
        limit = min(self._outliers.reward_limit, 2 * largest_return)
        sample = self._replay.sample(config.minibatch, rng, config.n_step, config.gamma, limit)
        importance = sample.chances**-_IMPORTANCE_EXPONENT
        batch = Minibatch(
            weight=(importance / importance.sum()).astype(np.float32),
            reward=(sample.reward / normalizer.return_scale[1]).astype(np.float32),
            discount=sample.discount.astype(np.float32),
            action=sample.action,
            invalid_actions=sample.invalid_actions,
            before=[normalizer.stacked_inputs(sample.before.vectors), *sample.before.frames],
            after=[normalizer.stacked_inputs(sample.after.vectors), *sample.after.frames],
        )
        metrics, errors = self._backend.fit(batch, rng)
        require_finite(metrics)
        if exponent := self._backend.priority_exponent:
            self._replay.prioritize(sample.places, np.maximum(errors, _LEAST_ERROR) ** exponent)
        return metrics

    def _largest_return(self, rollout: Rollout, rows: Array) -> float:
        """Of discounted sums that run forward, which need no episode to have ended.

        Outliers are left out.
        """
        largest, gamma, clip = 0.0, self._config.gamma, self._config.reward_clip or math.inf
        for trajectory, start, reward in rollout.table[["trajectory", "start", "reward"]][
            rows
        ].tolist():
            earned = 0.0 if start else gamma * self._earned.get(trajectory, 0.0)
            reward = min(max(reward, -clip), clip)
            earned += reward if abs(reward) <= self._outliers.reward_limit else 0.0
            self._earned[trajectory] = earned
            largest = max(largest, abs(earned))
        return largest
