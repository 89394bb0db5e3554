"""Without `eval_every`: choose the best checkpoint, and whether its actions are sampled."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from outpace.collect.collector import RolloutSource
from outpace.data.snapshot import Snapshot
from outpace.evaluation.episodes import (
    EvalSpec,
    Evaluation,
    ReturnStats,
    run_episodes,
    run_greedy_or_sampled,
    uncounted_steps,
)
from outpace.run.checkpoints import Checkpoint
from outpace.run.progress import WINDOW, Progress
from outpace_worker.errors import OutpaceError

MIN_EPISODES = 10  # With fewer, training's mean return is too noisy to use.
_CLEAR_RISE = 4.0  # In standard errors.
_MIN_CHECK_EPISODES = 8
# The final check is skipped if one evaluation would exceed both of these.
_MAX_SHARE_OF_STEPS, _MAX_SECONDS = 0.05, 1.0
_RANDOM_SHARE_OF_STEPS = 0.01  # Short episodes are cheap and noisy, so random play gets more.
_ROLLOUT_STEPS = 64


class Peak:
    """Decides from training's mean return when to replace the best checkpoint.

    A peak counts only once the return has clearly risen. A return that starts high says nothing
    about the policy: the first episodes to end are the shortest, and a task may be easy at first.
    """

    def __init__(self, has_risen: bool) -> None:
        self._has_risen, self._lowest = has_risen, math.inf

    def is_better(self, progress: Progress, best: Checkpoint | None) -> bool:
        mean_return = progress.mean_return
        if mean_return is None or progress.episodes < MIN_EPISODES:
            return False
        if not self._has_risen:
            self._lowest = min(self._lowest, mean_return)
            error = float(np.std(progress.returns)) / math.sqrt(len(progress.returns))
            self._has_risen = mean_return > self._lowest + _CLEAR_RISE * error
            return True
        if best is None or best.is_evaluated or best.mean_return is None:
            return True
        return mean_return >= best.mean_return


class Peaks:
    """Chooses the best checkpoint: by the rating in self-play, and else by each policy's return."""

    def __init__(self, progress: Progress, has_risen: bool) -> None:
        self._progress, self._lessons = progress, dict(progress.lessons)
        self._peaks: defaultdict[str | None, Peak] = defaultdict(lambda: Peak(has_risen))

    def best_of(
        self, best: Checkpoint | None, current: Callable[[], Checkpoint]
    ) -> Checkpoint | None:
        progress = self._progress
        if progress.lessons != self._lessons:  # Returns in another lesson cannot be compared.
            self._lessons, best = dict(progress.lessons), None
            self._peaks = defaultdict(lambda: Peak(has_risen=False))
        if progress.rating is not None:
            is_better = best is None or best.rating is None or progress.rating >= best.rating
            return current() if is_better else best
        if not progress.policies:
            return current() if self._peaks[None].is_better(progress, best) else best
        better = [
            name
            for name, own in progress.policies.items()
            if self._peaks[name].is_better(own, best and best.of_policy(name))
        ]
        if not better:
            return best
        return best.with_policies_of(current(), better) if best else current()


def final_check(
    source: RolloutSource,
    instances: int,
    progress: Progress,
    seed: int,
    deadline: float,
    latest: Checkpoint,
    best: Checkpoint | None,
) -> tuple[Checkpoint, Checkpoint] | None:
    """Run a few episodes on training's envs. Return the latest and best, each with `sample` set.

    Return None if the check would cost too much, or cannot be finished.
    """
    episodes = instances * math.ceil(_MIN_CHECK_EPISODES / instances)
    agent_episodes = episodes * latest.snapshot.normalizer.spec.usual_agents
    steps = agent_episodes * (progress.mean_length or 0)
    if progress.episodes < MIN_EPISODES or _is_too_expensive(steps, source, progress):
        return None
    # Greedy actions may loop forever.
    eval_spec = EvalSpec(episodes, seed, 2 * max(progress.lengths), _ROLLOUT_STEPS)
    training = ReturnStats.of(progress.returns)

    def evaluate(checkpoint: Checkpoint, expected: ReturnStats) -> Evaluation | None:
        with uncounted_steps(source), suppress(OutpaceError):  # The run is already saved.
            return run_greedy_or_sampled(
                source, instances, checkpoint.snapshot, eval_spec, expected, deadline
            )
        return None

    if (latest_result := evaluate(latest, training)) is None:
        return None
    latest = replace(latest, sample=latest_result.sample)
    if best is None or best.mean_return is None:
        return latest, latest
    peak = training._replace(mean=best.mean_return)
    if not peak.is_clearly_above(latest_result):
        return latest, latest
    # The task may have been easier at the peak, so evaluate that policy on the task as it is now.
    if (best_result := evaluate(best, peak)) is None:
        return latest, best
    if best_result.mean_return > latest_result.mean_return:
        return latest, replace(best, sample=best_result.sample)
    return latest, latest


def random_play(
    source: RolloutSource,
    instances: int,
    progress: Progress,
    seed: int,
    deadline: float,
    untrained: Snapshot,
) -> list[float] | None:
    """The returns of a few episodes of an untrained policy, or None if they would cost too much."""
    longest = progress.learning.longest_episode
    if progress.episodes < MIN_EPISODES or not longest:
        return None
    episode_steps = untrained.normalizer.spec.usual_agents * longest
    affordable = min(WINDOW, _RANDOM_SHARE_OF_STEPS * source.steps / episode_steps)
    episodes = instances * math.ceil(max(_MIN_CHECK_EPISODES, affordable) / instances)
    if _is_too_expensive(episodes * episode_steps, source, progress):
        return None
    eval_spec = EvalSpec(episodes, seed, 2 * longest, _ROLLOUT_STEPS, sample=True)
    evaluation = None
    with uncounted_steps(source), suppress(OutpaceError):  # The run is already saved.
        evaluation = run_episodes(source, instances, untrained, eval_spec, deadline)
    if evaluation is None or any(row["capped"] for row in evaluation.rows):
        return None
    return [row["return"] for row in evaluation.rows]


def _is_too_expensive(steps: float, source: RolloutSource, progress: Progress) -> bool:
    collect_seconds = sum(progress.phase_seconds.values()) - progress.phase_seconds["learning"]
    is_slow = steps * collect_seconds > _MAX_SECONDS * progress.steps
    return is_slow and steps > _MAX_SHARE_OF_STEPS * source.steps
