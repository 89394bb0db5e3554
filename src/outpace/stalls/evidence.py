"""What the learning curve and the recent steps show at one moment."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from outpace.run.learning_record import LearningRecord
from outpace.stalls import curve
from outpace.stalls.curve import Sample
from outpace.stalls.recent_steps import RecentSteps

MIN_STEPS = 8000  # Before this, a flat return says nothing.
_MIN_REPLAYED_STEPS = 1000  # An off-policy run may be over by then, so it cannot wait as long.
_SPARSE = 0.1  # Rewards are sparse if fewer than this share of the steps have one.
_ALMOST_NONE = 0.001
_EPISODES_EXPECTED = 100  # In a run of this many episodes' length, some must end in each quarter.
_STEADY = 0.1  # The standard deviation of returns, as a share of the gain over random play.


class Evidence:
    def __init__(
        self, record: LearningRecord, recent: RecentSteps, steps: int, is_off_policy: bool = False
    ) -> None:
        self.record, self.recent, self.steps = record, recent, steps
        self._steps_to_find_reward = _MIN_REPLAYED_STEPS if is_off_policy else MIN_STEPS
        # Without enough episodes, the reward per step stands in for the return.
        self._has_returns = curve.is_rising(record.returns) is not None
        self._curve = record.returns if self._has_returns else record.step_rewards
        self.is_rising = curve.is_rising(self._curve)
        self.is_flat = self.is_rising is False and steps >= MIN_STEPS
        self.returns = curve.recent(record.returns)
        self.random_play = Sample.of(record.random_returns)

    @cached_property
    def is_at_chance(self) -> bool:
        """Whether the return is flat, and no better than random play's."""
        if not (self.is_flat and self._has_returns and self.returns and self.random_play.size):
            return False
        if len(self.recent.spec.policy_names) > 1:  # Its first episodes met weaker rivals.
            return False
        # In a zero-sum game, the mean return is zero at any level of skill.
        is_zero_sum = abs(self.returns.mean) < _STEADY * math.sqrt(self.returns.variance)
        return not (self._is_above_the_start or (is_zero_sum and self.recent.spec.is_multi_agent))

    @property
    def has_learnt(self) -> bool:
        """Whether the curve is above its start. Long episodes may leave that unknown for long."""
        if self._has_returns:
            return self._is_above_the_start
        now, start = curve.recent(self._curve), Sample(*self._curve[0][1:])
        return now is not None and now.is_above(start) and not self.record.longest_episode

    @cached_property
    def has_sparse_rewards(self) -> bool:
        return self._eventful_share < _SPARSE

    @property
    def has_action_costs(self) -> bool:
        """Whether rewards are sparse only after a cost for acting is taken out."""
        return self.has_sparse_rewards and self.recent.share_off_median() >= _SPARSE

    @cached_property
    def has_found_no_reward(self) -> bool:
        """Whether the policy meets only costs: no positive reward, and no way to end an episode."""
        if self._has_a_goal or self.steps < self._steps_to_find_reward:
            return False
        if self._is_above_the_start and np.median(self.recent.column("reward")) == 0:
            return False  # The task may be only to avoid penalties.
        # Learning to avoid penalties is progress, but learning to do nothing is not.
        return self._eventful_share < (_SPARSE if self.is_flat else _ALMOST_NONE)

    @property
    def has_found_reward(self) -> bool:
        """Whether the policy gets clearly more than at first, and not only by saving costs."""
        return self._has_a_goal and self._is_above_the_start

    @property
    def may_need_memory(self) -> bool:
        """Whether the return is nearly flat, yet unsteady. Steady success needs no memory."""
        # Among thousands of episodes, even a tiny rise is more than noise.
        is_slow = self.steps >= MIN_STEPS and curve.changes_little(self.record.returns)
        if not ((self.is_flat or is_slow) and self.returns):
            return False
        gain = self.returns.mean - self.random_play.mean
        return math.sqrt(self.returns.variance) > _STEADY * gain

    @property
    def has_endless_episodes(self) -> bool:
        longest = self.record.longest_episode
        has_stopped_ending = self.returns is None and self.steps > _EPISODES_EXPECTED * longest
        return self.record.last_reset_at > self.steps / 2 or has_stopped_ending

    @cached_property
    def _is_above_the_start(self) -> bool:
        now, random_play = self.returns, self.random_play
        if now is None:
            return False
        if random_play.size and now.is_above(random_play):
            return True
        lows = curve.parts_clearly_below(self.record.returns, now)
        if self.record.has_measured_random_play and now.mean <= random_play.mean:
            # Either the few random episodes were lucky, or the task was harder at the lows.
            return any(not random_play.is_above(low) for low in lows)
        return bool(lows)

    @property
    def _has_a_goal(self) -> bool:
        """An ending counts, since it may be the goal, or the failure to be avoided."""
        return self.record.last_paid_at > self.steps / 2 or self.record.has_unpaid_ending

    @cached_property
    def _eventful_share(self) -> float:
        return self.recent.eventful_share()
