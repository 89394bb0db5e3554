"""The off-policy learner: it stores every step, and learns from samples while envs are stepping."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np

from outpace.algorithms.base import Adjustments, Backend, ImitationStage, require_finite
from outpace.algorithms.novelty import Novelty
from outpace.config import defaults
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.replay import Replay, Returns, Sample
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.distribution import action_parts, in_policy_units
from outpace.utils.jit import Array
from outpace.utils.threads import Cores
from outpace_worker.envs.hindsight import goal_spans

TARGET_PREFIX = "target."  # It begins the names of the target weights, in the optimiser's state.
_IMPORTANCE_EXPONENT = 0.5  # Prioritised replay's beta.
_MIN_ERROR = 1e-6  # No priority may be zero, or that step would never be sampled again.
_REWARD_STEPS = 20_000  # The size of rewards is a mean over about this many steps.
_FEW_ROWS = 8000  # With more data than this, `input_decay` and random choices are needed less.
_UNIT_WITHOUT_REWARDS = 0.01  # Small, so that a first real reward outweighs the bonus.


class Minibatch(NamedTuple):
    weight: Array  # The weights add up to 1.
    reward: Array  # In the critic's units.
    discount: Array
    action: Array
    next_invalid_actions: Array
    invalid_actions: Array
    positions: Array  # As in the replay's `Sample`.
    scarcity: Array  # One number, which falls from 1 in inverse proportion to the replay's size.
    shifts: Array  # For `obs` and `next_obs`, each row's random shift down and right. May be empty.
    expert_action: Array  # It has no columns if the run imitates nothing.
    imitation: Array  # Each row's weight for its expert's action, and zero where there is none.
    loss_weights: Array  # The value loss's weight, and the encoder's share of the actor's gradient.
    obs: list[Array]  # The normalised vector, followed by the frames.
    next_obs: list[Array]


class Rates(NamedTuple):
    learning_rate: float
    actor_scale: float  # An actor that has a critic learns at this share of the rate.
    input_share_kept: float  # Of the first layers' weights from the features, in each step.


class OffPolicyBackend(Backend, Protocol):
    """`Model`, in off_policy_torch.py, explains the attributes and `exploration_weights`."""

    metrics: tuple[str, ...]
    largest_value: float
    priority_exponent: float

    def begin_update(self, normalizer: Normalizer, rates: Rates) -> None: ...

    def fit(self, batch: Minibatch, rng: np.random.Generator) -> tuple[Array, Array]:
        """Take one gradient step. Returns its metrics, and with priorities each sample's error."""

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]: ...


class OffPolicyLearner:
    def __init__(
        self,
        config: Config,
        backend: OffPolicyBackend,
        replay: Replay,
        normalizer: Normalizer,
        cores: Cores,
    ) -> None:
        self._config = config
        self._backend = backend
        self._replay = replay
        self._normalizer = normalizer
        self._cores = cores
        self._update_ratios = defaults.update_ratios(config, normalizer.spec)
        self._version = 0
        self._outliers = Outliers(normalizer.spec, config.reward_clip)
        self._new_steps, self._policy_lag = 0, 0.0
        self._gradient_steps_due = 0.0  # The fraction that the last update left over.
        self._last_update_ratio = 0.0
        self._running_returns: dict[int, float] = {}  # By trajectory id.
        self._novelty, self._reward_size = Novelty(), 0.0
        self._adjustments: Adjustments | None = None
        self._action_parts = action_parts(normalizer.spec)
        self._imitation_weight, self._gradient_steps = 0.0, 0
        self._demonstrations: Replay | None = None
        self._demonstrations_have_rewards = False

    def imitate(self, stage: ImitationStage) -> None:
        self._imitation_weight = stage.weight
        if not stage.weight:
            self._demonstrations = None

    def add_demonstrations(self, rollouts: list[Rollout], has_rewards: bool, is_new: bool) -> None:
        self._demonstrations = Replay(rollouts[0].spec, sum(each.size for each in rollouts))
        self._demonstrations_have_rewards = has_rewards
        for rollout in rollouts:
            self._demonstrations.add(rollout)
            if is_new:
                self._update_normalizer(rollout, rollout.steps())
        self._running_returns.clear()

    def pretrain(self, gradient_steps: int) -> None:
        rng = np.random.default_rng([self._config.seed, self._version])
        self._backend.begin_update(self._normalizer, self._rates(self._config.learning_rate))
        for _ in range(gradient_steps):
            self._gradient_step(rng)
        self._version += 1

    def adjust(self, adjustments: Adjustments) -> None:
        before, self._adjustments = self._adjustments or adjustments, adjustments
        if adjustments.reward_offset != before.reward_offset:
            self._normalizer = self._normalizer.for_a_new_task(resets_return_scale=True)
        self._config = self._config.updated(
            gamma=adjustments.gamma, curiosity=adjustments.curiosity
        )

    def observe(self, rollout: Rollout) -> None:
        rows = rollout.steps()
        if self._config.curiosity:
            self._add_novelty(rollout, rows, self._config.curiosity)
        self._replay.add(rollout)
        rollout["reward"][:] -= self._reward_offset  # The replay subtracts it when it samples.
        self._new_steps += len(rows)
        self._policy_lag = float(np.mean(self._version - rollout["version"][rows]))
        self._update_normalizer(rollout, rows)

    def step(self, rate_scale: float) -> dict[str, float]:
        config, backend = self._config, self._backend
        env_steps, self._new_steps = self._new_steps, 0
        learning_rate = config.learning_rate * rate_scale
        rng = np.random.default_rng([config.seed, self._version])
        metrics: list[Array] = []
        if self._has_started:
            least, most = (self._gradient_steps_due + r * env_steps for r in self._update_ratios)
            backend.begin_update(self._normalizer, self._rates(learning_rate))
            # All cores are free once collection has its next rollout and is waiting for this one.
            while len(metrics) + 1 <= (least if self._cores.are_all_free else most):
                metrics.append(self._gradient_step(rng))
            self._gradient_steps_due = max(0.0, least - len(metrics))
        self._version += 1
        self._last_update_ratio = len(metrics) / env_steps
        means = np.mean(metrics, axis=0).tolist() if metrics else ()
        return dict(zip(backend.metrics, means, strict=False)) | {
            "update_ratio": self._last_update_ratio,
            "replay_size": len(self._replay),
            "learning_rate": learning_rate,
            "policy_lag": self._policy_lag,
        }

    def snapshot(self) -> Snapshot:
        weights = self._backend.weights()
        rng = np.random.default_rng([self._config.seed, self._version, 1])
        noisy = self._backend.exploration_weights(weights, rng) if self._has_started else {}
        is_correlated = bool(self._adjustments and self._adjustments.has_correlated_noise)
        return Snapshot(
            self._version, weights, self._normalizer, noisy, has_correlated_noise=is_correlated
        )

    def state(self) -> dict[str, Array]:
        return self._backend.optimizer_state() | self._outliers.state()

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version

    @property
    def _reward_offset(self) -> float:
        return self._adjustments.reward_offset if self._adjustments else 0.0

    @property
    def _scarcity(self) -> float:
        return min(1.0, _FEW_ROWS / max(1, len(self._replay)))

    @property
    def _has_started(self) -> bool:
        """Whether learning has started. Until then, a new policy acts at random."""
        has_enough = self._replay.steps >= self._config.learning_starts or self._config.imitates
        is_full = len(self._replay) == self._replay.capacity
        return (has_enough or is_full) and self._replay.can_sample

    def _update_normalizer(self, rollout: Rollout, rows: Array) -> None:
        normalizer = self._outliers.update(self._normalizer, rollout, rows)
        if not normalizer.moments["returns"].count:  # The scale of returns has been reset.
            self._running_returns.clear()
        if rollout.spec.has_goals:  # Relabelling will show achieved goals as desired goals.
            achieved, desired = goal_spans(rollout.spec)
            relabelled = self._outliers.without_outliers(rollout.observations.vector[rows])
            relabelled[:, desired] = relabelled[:, achieved]
            normalizer = normalizer.with_vectors(relabelled)
        unit = self._largest_return(rollout, rows) / self._backend.largest_value
        self._normalizer = normalizer.with_return_unit_of_at_least(unit)

    def _rates(self, learning_rate: float) -> Rates:
        least, most = self._update_ratios
        expected_ratio = min(max(self._last_update_ratio, least), most)
        actor_scale = min(1.0, (self._config.actor_update_ratio or math.inf) / expected_ratio)
        decay = self._config.input_decay * self._scarcity
        return Rates(learning_rate, actor_scale, math.exp(-decay * learning_rate))

    def _add_novelty(self, rollout: Rollout, rows: Array, curiosity: float) -> None:
        """Add a bonus of about the size of the env's own rewards. The replay keeps the sums."""
        limit = self._outliers.reward_limit
        size = float(np.abs(rollout["reward"][rows] - self._reward_offset).clip(max=limit).mean())
        share = min(1.0, len(rows) / _REWARD_STEPS) if self._reward_size else 1.0
        self._reward_size += share * (size - self._reward_size)
        unit = self._reward_size or _UNIT_WITHOUT_REWARDS
        rollout["reward"][:] += curiosity * unit * self._novelty.bonus(rollout, self._normalizer)

    def _gradient_step(self, rng: np.random.Generator) -> Array:
        config, normalizer, replay = self._config, self._normalizer, self._replay
        self._gradient_steps += 1
        # Half of the minibatches are demonstrations (arXiv 2302.02948).
        if self._demonstrations and (self._gradient_steps % 2 or not replay.can_sample):
            replay = self._demonstrations
        # No ordinary reward is over twice the largest return, so this only clips outliers.
        largest_return = normalizer.return_scale[1] * self._backend.largest_value
        limit = min(self._outliers.reward_limit, 2 * largest_return)
        draw = (
            config.minibatch,
            rng,
            Returns(config.n_step, config.gamma, limit, self._reward_offset),
        )
        if config.recurrent:
            sample = replay.sample_sequences(*draw, config.memory_steps)
        else:
            sample = replay.sample(*draw)
        importance = sample.priority**-_IMPORTANCE_EXPONENT
        expert_action, imitation = self._labels(sample)
        value_weight = replay is self._replay or self._demonstrations_have_rewards
        # A critic with parts of its own may not need the encoder, and so would not train it.
        encoder_share = 1.0 if normalizer.spec.has_critic_only else self._imitation_weight
        batch = Minibatch(
            weight=(importance / importance.sum()).astype(np.float32),
            reward=(sample.reward / normalizer.return_scale[1]).astype(np.float32),
            discount=sample.discount.astype(np.float32),
            action=sample.action,
            next_invalid_actions=sample.next_invalid_actions,
            invalid_actions=sample.invalid_actions,
            positions=sample.positions,
            scarcity=np.full(1, self._scarcity, np.float32),
            shifts=self._random_shifts(len(sample.obs.vectors), rng),
            expert_action=expert_action,
            imitation=imitation,
            loss_weights=np.array([value_weight, encoder_share], np.float32),
            obs=[normalizer.stacked_inputs(sample.obs.vectors), *sample.obs.frames],
            next_obs=[normalizer.stacked_inputs(sample.next_obs.vectors), *sample.next_obs.frames],
        )
        metrics, errors = self._backend.fit(batch, rng)
        require_finite(metrics)
        if exponent := self._backend.priority_exponent:
            # A glitch's error never falls, so it would be replayed until it had been learnt.
            is_outlier = np.abs(batch.reward) > self._backend.largest_value
            errors = np.where(is_outlier, np.median(errors), errors)
            replay.prioritize(sample.indices, np.maximum(errors, _MIN_ERROR) ** exponent)
        return metrics

    def _labels(self, sample: Sample) -> tuple[Array, Array]:
        """The expert's actions, and their weights."""
        weights = np.zeros(len(sample.action), np.float32)
        if not self._config.imitates:
            return sample.action[:, :0].copy(), weights
        if not (self._imitation_weight and sample.expert_action.size):
            return sample.action, weights
        labels = in_policy_units(self._action_parts, sample.expert_action)
        is_labelled = ~np.isnan(labels[:, :1])
        weights[is_labelled[:, 0]] = self._imitation_weight**2
        return np.where(is_labelled, labels, sample.action), weights

    def _random_shifts(self, rows: int, rng: np.random.Generator) -> Array:
        most = self._config.image_shift
        return rng.integers(-most, most + 1, (2, rows if most else 0, 2))

    def _largest_return(self, rollout: Rollout, rows: Array) -> float:
        """The largest running discounted sum of rewards, without outliers.

        The sums run forward in time, so no episode needs to have ended. They go on through a time
        limit, as values do.
        """
        largest, gamma, clip = 0.0, self._config.gamma, self._config.reward_clip or math.inf
        steps = rollout.table[["trajectory", "terminated", "reward"]][rows].tolist()
        for trajectory, has_terminated, reward in steps:
            total = gamma * self._running_returns.get(trajectory, 0.0)
            reward = min(max(reward, -clip), clip)
            if abs(reward) <= self._outliers.reward_limit:
                total += reward
            self._running_returns[trajectory] = 0.0 if has_terminated else total
            largest = max(largest, abs(total))
        return largest
