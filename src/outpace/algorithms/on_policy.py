"""The on-policy learner: an actor and a critic learn from the last few rollouts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from outpace.algorithms.base import Adjustments, ImitationStage
from outpace.algorithms.cloning import Cloning
from outpace.algorithms.novelty import Novelty
from outpace.algorithms.on_policy_backend import OnPolicyBackend
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.outliers import Outliers
from outpace.data.recent_rollouts import RecentRollouts
from outpace.data.returns import advantages, v_trace
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.utils.jit import Array

_NOVELTY_DISCOUNT = 0.9  # With no critic for the bonus, a longer horizon would be mostly noise.
_RATE_SCALE_KEY = "actor_rate_scale"  # In the learner's state.
_MIN_RATE_SCALE, _MAX_RATE_CHANGE = 0.01, 1.5
_KL_RESPONSE = 0.3  # The KL divergence is noisy, so one update corrects only a part of its error.
_CLONING_RATIO = 0.25  # Gradient steps of cloning for each env step, at full weight.
_CLONING_RATE = 2.0  # Times the learning rate. Cloning's gradient is far less noisy.
# With less, a clone gives up its return for rewards that come early.
_LAMBDA_OF_A_NEW_CRITIC = 0.99


class Experience(NamedTuple):
    """The input of one update."""

    rollout: Rollout  # The new one, followed by any earlier ones that `kept_rollouts` keeps.
    rows: Array  # The rows that are steps.
    new_steps: int  # The first so many of `rows` are new.
    lag: Array  # For each of `rows`, how many updates old its policy was when the step was new.
    acting_normalizer: Normalizer  # The update must normalise observations as acting did.
    normalizer: Normalizer  # For the next policy. It includes this rollout's observations.
    # The size to clip rewards to. The actor gets an outlier in full, because it may be real and can
    # spoil one update at most. The critic does not, because its scale would stay wrong.
    reward_clip: float
    critic_reward_clip: float
    # For each row, the advantage of novelty, or None. The critic knows nothing of the bonus.
    novelty: Array | None
    actor_rate_scale: float  # For the actor's learning rate. `target_kl` and imitation lower it.


# The float is the learning rate. An update returns its metrics and the next policy's normaliser.
UpdateFunction = Callable[
    [OnPolicyBackend, Experience, Config, float, np.random.Generator],
    tuple[dict[str, float], Normalizer],
]


class OnPolicyLearner:
    def __init__(
        self,
        update: UpdateFunction,
        config: Config,
        backend: OnPolicyBackend,
        normalizer: Normalizer,
    ) -> None:
        self._update = update
        self._config = config
        self._backend = backend
        self._normalizer = normalizer
        self._outliers = Outliers(normalizer.spec, config.reward_clip)
        self._version = 0
        self._rollout = Rollout(normalizer.spec, 0)
        self._recent = RecentRollouts(config.kept_rollouts)
        self._novelty = Novelty()
        self._adjustments: Adjustments | None = None
        self._actor_rate_scale = 1.0
        self._scheduled: dict[str, float] = {}
        self._cloning = Cloning(config, backend)
        self._imitation = ImitationStage()

    def imitate(self, stage: ImitationStage) -> None:
        self._imitation = stage
        if not stage.weight:
            self._cloning.clear()

    def add_demonstrations(self, rollouts: list[Rollout], has_rewards: bool, is_new: bool) -> None:
        for rollout in rollouts:
            if is_new:
                self._update_normalizer(rollout)
            self._cloning.add_demonstration(rollout, has_rewards)

    def pretrain(self, gradient_steps: int) -> None:
        self._clone(gradient_steps, 1.0)
        self._version += 1

    def adjust(self, adjustments: Adjustments) -> None:
        before, self._adjustments = self._adjustments or adjustments, adjustments
        gamma, gae_lambda, curiosity, reward_offset, _ = adjustments
        if reward_offset != before.reward_offset:
            self._normalizer = self._normalizer.for_a_new_task(resets_return_scale=True)
            self._recent.clear()
        elif gamma != before.gamma:
            self._normalizer = self._normalizer.for_a_new_task(resets_return_scale=False)
        self._config = self._config.updated(gamma=gamma, gae_lambda=gae_lambda, curiosity=curiosity)

    def observe(self, rollout: Rollout) -> None:
        self._rollout = rollout
        if self._imitation.weight and rollout.spec.has_expert:
            self._cloning.add_labelled(rollout)
        if self._adjustments:
            rollout["reward"][:] -= self._adjustments.reward_offset

    def step(self, rate_scale: float) -> dict[str, float]:
        learning_rate = self._config.learning_rate * rate_scale
        self._follow_schedules(rate_scale)
        if self._imitation.expert_plays:  # Those steps say nothing about this policy's actions.
            self._update_normalizer(self._rollout)
            metrics = {"learning_rate": learning_rate}
        else:
            metrics = self._learn_from_rewards(learning_rate)
        if weight := self._imitation.weight:  # Last, or the rollout would be off-policy.
            steps = math.ceil(_CLONING_RATIO * weight * len(self._rollout.steps()))
            metrics |= self._clone(steps, weight * rate_scale)
        self._version += 1
        return metrics

    def snapshot(self) -> Snapshot:
        is_correlated = bool(self._adjustments and self._adjustments.has_correlated_noise)
        weights, normalizer = self._backend.weights(), self._normalizer
        return Snapshot(self._version, weights, normalizer, has_correlated_noise=is_correlated)

    def state(self) -> dict[str, Array]:
        rate_scale = {_RATE_SCALE_KEY: np.array([self._actor_rate_scale])}
        return self._backend.optimizer_state() | self._outliers.state() | rate_scale

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._backend.restore(snapshot.weights, state)
        self._outliers.restore(snapshot.normalizer, state)
        self._normalizer, self._version = snapshot.normalizer, snapshot.version
        self._recent.clear()
        saved = state.get(_RATE_SCALE_KEY) if state and self._config.target_kl else None
        self._actor_rate_scale = 1.0 if saved is None else float(saved[0])

    def _follow_schedules(self, rate_scale: float) -> None:
        config, left = self._config, round(rate_scale, 2)  # Each change records new CUDA graphs.
        ends = {"entropy": config.final_entropy, "clip": config.final_clip}
        scheduled = {
            key: end + left * (getattr(config, key) - end)
            for key, end in ends.items()
            if end is not None
        }
        if scheduled != self._scheduled:
            self._scheduled = scheduled
            self._backend.configure(config.updated(**scheduled))

    def _clone(self, steps: int, rate_scale: float) -> dict[str, float]:
        rng = np.random.default_rng([self._config.seed, self._version, 1])
        learning_rate = _CLONING_RATE * self._config.learning_rate * rate_scale
        is_only_imitating = self._imitation.weight == 1
        loss, self._normalizer = self._cloning.fit(
            steps, self._normalizer, learning_rate, is_only_imitating, rng
        )
        return {"imitation_loss": loss}

    def _update_normalizer(self, rollout: Rollout) -> None:
        self._normalizer = self._outliers.update(self._normalizer, rollout, rollout.steps())

    def _learn_from_rewards(self, learning_rate: float) -> dict[str, float]:
        config, experience = self._config, self._experience()
        if self._imitation.is_critic_new and config.adapt_horizon:
            config = config.updated(gae_lambda=max(config.gae_lambda, _LAMBDA_OF_A_NEW_CRITIC))
        rng = np.random.default_rng([config.seed, self._version])
        metrics, self._normalizer = self._update(
            self._backend, experience, config, learning_rate, rng
        )
        if config.target_kl:
            metrics["actor_learning_rate"] = learning_rate * experience.actor_rate_scale
            self._follow_target_kl(config.target_kl, metrics["approx_kl"])
        lag = experience.lag[: experience.new_steps]
        return metrics | {
            "learning_rate": learning_rate,
            "policy_lag": float(lag.sum()) / len(lag),
            "stale_steps": int(np.count_nonzero(lag > config.max_policy_lag)),
        }

    def _follow_target_kl(self, target_kl: float, kl: float) -> None:
        """As a policy's noise falls, the same learning rate takes ever larger steps."""
        change = (target_kl / max(kl, 1e-9)) ** _KL_RESPONSE
        change = min(max(change, 1 / _MAX_RATE_CHANGE), _MAX_RATE_CHANGE)
        self._actor_rate_scale = min(max(self._actor_rate_scale * change, _MIN_RATE_SCALE), 1.0)

    def _experience(self) -> Experience:
        new_rows = self._rollout.steps()
        normalizer = self._outliers.update(self._normalizer, self._rollout, new_rows)
        novelty = None
        if self._config.curiosity:
            novelty = self._novelty_advantage(new_rows, normalizer)
            self._recent.clear()  # What was new in an earlier rollout no longer is.
        rollout = self._recent.add(self._rollout)
        rows = rollout.steps()
        reward_clip, limit = self._config.reward_clip or math.inf, self._outliers.reward_limit
        has_outlier = limit < np.abs(rollout["reward"][rows]).max()
        lag = self._version - (rollout["version"] + self._recent.ages())[rows]
        if has_outlier:
            self._recent.clear()
        return Experience(
            rollout=rollout,
            rows=rows,
            new_steps=len(new_rows),
            lag=lag,
            # A new policy ignores its inputs, so its first update can use the new statistics.
            acting_normalizer=self._normalizer if self._version else normalizer,
            normalizer=normalizer,
            reward_clip=reward_clip,
            critic_reward_clip=min(limit, reward_clip) if has_outlier else reward_clip,
            novelty=novelty,
            actor_rate_scale=self._actor_rate_scale * (1 - self._imitation.weight),
        )

    def _novelty_advantage(self, rows: Array, normalizer: Normalizer) -> Array:
        """The sum of the next few steps' bonuses, with a standard deviation of `curiosity`."""
        assert self._config.curiosity is not None
        table = self._rollout.table[: self._rollout.size].copy()
        table["reward"] = self._novelty.bonus(self._rollout, normalizer)
        usual = np.full(len(table), table["reward"][rows].mean() / (1 - _NOVELTY_DISCOUNT))
        sums = advantages(table, usual, _NOVELTY_DISCOUNT, 1.0, math.inf)
        mean, std = _mean_and_std(sums[rows])
        return (sums - mean) * (self._config.curiosity / (std + 1e-3))


def returns_and_advantages(
    experience: Experience, values: Array, ratio: Array, config: Config
) -> tuple[Array, Array]:
    """`v_trace`, with the critic's reward clip for the returns, and the actor's for advantages."""
    table = experience.rollout.table
    estimate = partial(v_trace, table, values, ratio, config.gamma, config.gae_lambda)
    returns, advantage = estimate(experience.reward_clip)
    if experience.critic_reward_clip < experience.reward_clip:
        returns, _ = estimate(experience.critic_reward_clip)
    return returns, advantage


def standardized(
    advantage: Array, experience: Experience, normalizer: Normalizer
) -> tuple[Array, float]:
    """Standardised advantages plus those of any novelty bonus, and the std they were divided by."""
    mean, std = _mean_and_std(advantage[experience.rows])
    scaled = (advantage - mean) / (std + 1e-8 * normalizer.return_scale[1])
    return (scaled if experience.novelty is None else scaled + experience.novelty), std


def explained_variance(values: Array, returns: Array, rows: Array) -> float:
    error_std, return_std = (_mean_and_std(x[rows])[1] for x in (returns - values, returns))
    return 1 - (error_std / return_std) ** 2 if return_std else 0.0


def _mean_and_std(values: Array) -> tuple[float, float]:
    """NumPy's own functions have an overhead that shows in an update of two milliseconds."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(float(deviations @ deviations) / len(values))
