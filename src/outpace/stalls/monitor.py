"""Follow a run's learning curve, apply the remedies for a stall, and keep the verdict up to date.

Everything here depends on steps and not on time, so a deterministic run repeats its decisions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from outpace.algorithms.base import Adjustments, Learner
from outpace.config.defaults import may_change_horizon
from outpace.config.schema import Config
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.run.progress import WINDOW, Progress
from outpace.stalls import curve, remedies
from outpace.stalls.endless import EpisodeAges, episode_limit
from outpace.stalls.evidence import MIN_STEPS, Evidence
from outpace.stalls.recent_steps import RecentSteps
from outpace.stalls.verdict import judge


class LearningMonitor:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        learner: Learner,
        new_policy: Snapshot,
        announce: Callable[[dict[str, object]], None],
    ) -> None:
        """`new_policy` has untrained weights. `announce` prints and journals a decision."""
        self._config, self._progress, self._learner = config, progress, learner
        self._new_policy, self._announce = new_policy, announce
        self._record = progress.learning
        self._spec = new_policy.normalizer.spec
        self._recent, self._ages = RecentSteps(self._spec), EpisodeAges()
        self._remedies = (
            remedies.OFF_POLICY if config.algorithm.is_off_policy else remedies.ON_POLICY
        )
        has_trained = progress.episodes or progress.steps > MIN_STEPS or config.init_from
        # Those whose first, nearly random episode is under way. None before the first rollout.
        self._first_trajectories: set[int] | None = (
            set() if has_trained or config.imitates else None
        )
        self._adjust_learner()

    def observe(self, rollout: Rollout, episodes: list[Episode], steps: int) -> bool:
        """Record a rollout that ends at `steps`. Return whether it is time to `check`."""
        record, rows = self._record, rollout.steps()
        rewards = rollout["reward"][rows]
        self._recent.add(rollout, rows)
        if not record.returns:
            median = float(np.median(rewards))
            record.step_cost = min(0.0, median) if np.mean(rewards == median) > 0.5 else 0.0
        endings = rewards[rollout["terminated"][rows]]
        # If every step costs something, an ending is the reward.
        if rewards.max() > record.step_cost or (record.step_cost and len(endings)):
            record.last_paid_at = steps
        if not record.step_cost and (endings <= 0).any():
            record.has_unpaid_ending = True
        if lengths := [episode.length for episode in episodes]:
            record.shortest_episode = min(record.shortest_episode or lengths[0], *lengths)
            record.longest_episode = max(record.longest_episode, *lengths)
        self._note_first_returns(rollout, episodes)
        curve.add(record.step_rewards, steps, [float(rewards.sum()) / len(rows)])
        return curve.add(record.returns, steps, [episode.reward for episode in episodes])

    def check(self, metrics: Mapping[str, float], share_done: float) -> bool:
        """Update the verdict, and apply any remedy. Return whether the learner has changed."""
        decisions_before = len(self._record.decisions)
        record, evidence = self._record, self._evidence()
        record.state, record.findings = judge(evidence, self._config, 0.0)
        entropy = metrics.get("entropy")
        now = remedies.Situation(self._config, self._progress, evidence, entropy, share_done)
        for remedy in self._remedies if self._config.stall_recovery else ():
            if message := remedy(now):
                self._decide(remedy.__name__, message)
                self._adjust_learner()
                if remedy in remedies.WITH_NEW_WEIGHTS:
                    self._learner.restore(self.untrained_policy(), None)
        return len(record.decisions) > decisions_before

    def may_need_reset(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        """Whether most env instances are in very long episodes. The collecting thread asks."""
        config = self._config
        if not config.stall_recovery or config.max_episode_steps or self._spec.is_multi_agent:
            return False
        self._ages.add(rollout, episodes)
        return self._ages.are_mostly_over(episode_limit(self._record))

    def decides_to_reset(self) -> bool:
        """Whether those episodes should be cut. No update may be under way."""
        self._ages.clear()
        record, limit = self._record, episode_limit(self._record)
        if not self._evidence().has_sparse_rewards:  # Then the policy can learn without episodes.
            return False
        record.resets, record.last_reset_at = record.resets + 1, self._progress.steps
        if record.resets == 1:
            self._decide(
                "reset",
                f"Most env instances have gone {limit:,} steps with no reward and no end of the "
                "episode. They are now reset whenever that happens.",
            )
        return True

    def untrained_policy(self) -> Snapshot:
        current = self._learner.snapshot()
        normalizer = current.normalizer.for_a_new_task(resets_return_scale=False)
        return replace(current, weights=self._new_policy.weights, normalizer=normalizer)

    def finish(self, random_returns: list[float] | None) -> None:
        """Give the final verdict, with the tests that cost too much to repeat."""
        record = self._record
        if not len(self._recent):
            return
        if random_returns:
            record.random_returns, record.has_measured_random_play = random_returns[:WINDOW], True
        evidence, explained_by_past = self._evidence(), 0.0
        has_memory = self._config.recurrent or self._spec.frame_stack > 1
        if evidence.may_need_memory and not has_memory:
            from outpace.stalls.memory import share_explained_by_the_past

            normalizer = self._learner.snapshot().normalizer
            explained_by_past = share_explained_by_the_past(self._recent, normalizer)
        record.state, record.findings = judge(evidence, self._config, explained_by_past)

    def _evidence(self) -> Evidence:
        is_off_policy = self._config.algorithm.is_off_policy
        return Evidence(self._record, self._recent, self._progress.steps, is_off_policy)

    def _note_first_returns(self, rollout: Rollout, episodes: list[Episode]) -> None:
        """Keep the episodes that began in the first rollout, when the policy was still random."""
        is_first_rollout, first = self._first_trajectories is None, self._record.random_returns
        if self._first_trajectories is None:
            self._first_trajectories = set(rollout["trajectory"].tolist())
        for episode in episodes if self._first_trajectories else ():
            if episode.trajectory in self._first_trajectories and len(first) < WINDOW:
                first.append(episode.reward)
            if not is_first_rollout:
                self._first_trajectories.discard(episode.trajectory)

    def _decide(self, kind: str, message: str) -> None:
        self._announce(self._progress.add_decision(kind, message))

    def _adjust_learner(self) -> None:
        config, record = self._config, self._record
        gamma, gae_lambda, has_correlated_noise = config.gamma, config.gae_lambda, False
        if may_change_horizon(config, self._spec):
            gamma, gae_lambda = record.gamma or gamma, record.gae_lambda or gae_lambda
            has_correlated_noise = bool(record.last_decided_at(remedies.LONG_HORIZON_START))
        curiosity = (record.curiosity or 0.0) if config.curiosity is None else config.curiosity
        self._learner.adjust(
            Adjustments(gamma, gae_lambda, curiosity, record.reward_offset, has_correlated_noise)
        )
