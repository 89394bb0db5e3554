"""What to do about a stall. Each remedy changes the record and returns why, or returns None."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from outpace.config.algorithms import CURIOSITY
from outpace.config.defaults import may_change_horizon
from outpace.config.schema import Config, applies
from outpace.run.progress import Progress
from outpace.stalls import discount
from outpace.stalls.curve import Sample
from outpace.stalls.evidence import Evidence
from outpace_worker.spec import Spec

FRESH_START, LONG_HORIZON_START = "fresh_start", "long_horizon_start"
# A cost for acting pulls steadily toward doing nothing, and must be outweighed. Without one, so
# large a bonus would only drown the rare rewards.
_CURIOSITY_AGAINST_COSTS = 4.0
_LAST_SHARE = 0.2  # Nothing new is tried in this last share of the budget.
_SMALL_GAIN = 2.0  # The return is at most this many times the best of the run's first episodes.
_EARLY_SHARE = 0.7  # Of the return, earned within one horizon.
_MIN_EPISODES = 24
_LONG_LAMBDA = 0.98
_HORIZONS_IN_A_LONG_EPISODE = 2.5
_LARGE_OFFSET = 10.0  # In standard deviations of the reward.
# Shares of a new policy's noise. For discrete actions, the first is a share of its entropy.
_COLLAPSED_SHARE, _WANING_SHARE = 0.1, 0.6
_GROWTH_BETWEEN_CHANGES = 1.25  # A change gets this many times the steps so far to show its effect.


class Situation(NamedTuple):
    config: Config
    progress: Progress
    evidence: Evidence
    entropy: float | None  # In the last update.
    share_done: float  # Of the budget.

    @property
    def is_ending(self) -> bool:
        return self.share_done > 1 - _LAST_SHARE

    @property
    def may_change_horizon(self) -> bool:
        return may_change_horizon(self.config, self.evidence.recent.spec)

    @property
    def must_keep_weights(self) -> bool:
        return bool(self.config.init_from or self.progress.imitation_weight)

    @property
    def may_get_harder(self) -> bool:
        """The return can be flat while skill grows, if rivals improve or the levels change."""
        has_levels = self.config.callback is not None or bool(self.config.curriculum)
        return self.evidence.recent.spec.is_multi_agent or has_levels

    def has_waited_since(self, kind: str, growth: float = _GROWTH_BETWEEN_CHANGES) -> bool:
        return self.progress.steps >= growth * self.progress.learning.last_decided_at(kind)


def curiosity(now: Situation) -> str | None:
    """Reward novelty for as long as sparse rewards give the policy nothing to learn from."""
    evidence, record = now.evidence, now.progress.learning
    if now.config.curiosity is not None:
        return None
    is_lost = evidence.has_found_no_reward or (
        evidence.is_at_chance and evidence.has_sparse_rewards
    )
    if is_lost and not record.curiosity and not now.is_ending:
        # Off-policy, so large a bonus would make it pay never to end an episode.
        is_strong = evidence.has_action_costs and not now.config.algorithm.is_off_policy
        record.curiosity = _CURIOSITY_AGAINST_COSTS if is_strong else CURIOSITY
        reason = "The return is flat, and rewards are rare"
        reason = "No reward has been found" if evidence.has_found_no_reward else reason
        return f"{reason}, so new observations now earn a bonus (curiosity={record.curiosity:g})."
    has_worked = evidence.has_found_reward and now.has_waited_since("curiosity", growth=1.5)
    if record.curiosity and (now.is_ending or has_worked):
        record.curiosity = 0.0
        reason = "The run is ending" if now.is_ending else "The policy now finds rewards"
        return f"{reason}, so the novelty bonus is off (curiosity=0)."
    return None


def horizon(now: Situation) -> str | None:
    """Lengthen the horizon, since the user wants the return without any discount."""
    record = now.progress.learning
    if not now.may_change_horizon or now.is_ending or not now.has_waited_since("horizon"):
        return None
    if now.evidence.has_learnt and not now.evidence.has_sparse_rewards:
        return None  # A body that falls sooner by moving faster would be taught to stand still.
    gamma = record.gamma or now.config.gamma
    if not (longer := discount.gamma_that_agrees(now.evidence.recent, gamma)):
        return None
    # Lambda too, or the policy would take the early reward before the critic knew the late one.
    record.gamma = record.gae_lambda = longer
    changed = "gamma and gae_lambda" if applies("gae_lambda", now.config.algo) else "gamma"
    return (
        f"With gamma={gamma:g}, episodes with a lower return look better. "
        f"So the horizon is now longer ({changed} {longer:g})."
    )


def long_horizon_start(now: Situation) -> str | None:
    """A discount can favour one push over a steady gait, and no small change leads between them."""
    config, record, evidence = now.config, now.progress.learning, now.evidence
    if (
        not (now.may_change_horizon and evidence.recent.spec.continuous_size)
        or now.must_keep_weights
    ):
        return None
    if now.may_get_harder or now.is_ending or record.last_decided_at(LONG_HORIZON_START):
        return None
    length, early = record.longest_episode, round(1 / (1 - config.gamma))
    is_long = record.shortest_episode == length >= _HORIZONS_IN_A_LONG_EPISODE * early
    if not (is_long and evidence.is_flat and evidence.steps >= _MIN_EPISODES * length):
        return None
    # A task may pay only early by design, so give up no more than the first episodes had taught.
    best_at_first = max(record.random_returns, default=0.0)
    if not evidence.returns or evidence.returns.mean > _SMALL_GAIN * best_at_first:
        return None
    # A return that is just passing zero on its way up would make any early reward look large.
    if not evidence.returns.is_above(Sample(size=math.inf, mean=0.0)):
        return None
    if (discount.early_reward(evidence.recent, early) or 0) <= _EARLY_SHARE * evidence.returns.mean:
        return None
    record.gamma, record.gae_lambda = round(1 - 1 / length, 9), _LONG_LAMBDA
    return (
        f"The return is flat, and the policy earns little after step {early} of "
        f"{length:,}. So it starts again with new weights, a longer horizon "
        f"(gamma={record.gamma:g}) and noise that is correlated in time. "
        "The best checkpoint is kept."
    )


def reward_offset(now: Situation) -> str | None:
    """If all episodes are equally long, a constant in every reward changes no policy's rank."""
    record = now.progress.learning
    is_equal = 0 < record.shortest_episode == record.longest_episode
    if record.reward_offset and not is_equal:
        record.reward_offset = 0.0
        return "Episodes now differ in length, so the rewards' mean is no longer subtracted."
    if record.reward_offset or not is_equal or not now.evidence.is_flat or now.is_ending:
        return None
    if now.config.init_from or now.config.imitates:  # Then skill may make the episodes equal.
        return None
    rewards = now.evidence.recent.column("reward")
    mean, std = float(np.mean(rewards)), float(np.std(rewards))
    if np.ptp(rewards) == 0 or abs(mean) < _LARGE_OFFSET * std:
        return None
    record.reward_offset = mean
    return (
        f"The return is flat, and each reward is {mean:,.6g} give or take only {std:,.3g}. All "
        "episodes are equally long, so that mean is now subtracted for learning."
    )


def fresh_start(now: Situation) -> str | None:
    """A policy that no longer explores, and is no better than random play, cannot improve."""
    evidence, spec = now.evidence, now.evidence.recent.spec
    # With nothing but costs, less noise is all that the policy has learnt.
    share = _WANING_SHARE if evidence.has_found_no_reward else _COLLAPSED_SHARE
    limit = _entropy_at(share, spec, now.config.initial_std)
    if now.entropy is None or now.entropy > limit or now.must_keep_weights:
        return None
    is_stuck = (evidence.is_at_chance and not now.may_get_harder) or evidence.has_found_no_reward
    if not is_stuck or now.is_ending or not now.has_waited_since(FRESH_START, growth=2):
        return None
    return (
        f"The policy has stopped exploring (entropy {now.entropy:.3g}) without learning the task, "
        "so it starts again with new weights. The best checkpoint is kept."
    )


def _entropy_at(share: float, spec: Spec, initial_std: float) -> float:
    gaussian = math.log(share * initial_std) + 0.5 * math.log(math.tau * math.e)
    return spec.continuous_size * gaussian + _COLLAPSED_SHARE * sum(map(math.log, spec.branches))


ON_POLICY = (curiosity, reward_offset, long_horizon_start, horizon, fresh_start)
WITH_NEW_WEIGHTS = (long_horizon_start, fresh_start)
OFF_POLICY = ON_POLICY[:-1]  # These algorithms never stop exploring.
