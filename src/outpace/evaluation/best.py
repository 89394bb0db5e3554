"""Choose the best policy, and how it acts, when no evaluations run during training."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from outpace.collect.collector import RolloutSource
from outpace.evaluation.episodes import EvalSpec, Evaluation, Expected, play_the_better_way
from outpace.run.checkpoints import Checkpoint
from outpace.run.progress import Progress
from outpace_worker.errors import OutpaceError

FEWEST_EPISODES = 10  # With fewer, training's mean return says too little.
_CLEAR_RISE = 4.0  # In standard errors.
_EPISODES = 8  # Of the final check, at least.
# It is skipped if one round would take both more than this share of the steps, and these seconds.
_SHARE_OF_STEPS, _SECONDS = 0.05, 1.0
_STRIDE = 64


class Peak:
    """Says when training's mean return is the one to keep.

    A peak counts only if the return rose to it. The first episodes to end are the shortest ones,
    and a task may be easy at first, so a return that starts high says nothing about the policy.
    """

    def __init__(self, has_risen: bool) -> None:
        self._has_risen, self._lowest = has_risen, math.inf

    def is_better(self, progress: Progress, best: Checkpoint | None) -> bool:
        earned = progress.mean_return
        if earned is None or progress.episodes < FEWEST_EPISODES:
            return False
        if not self._has_risen:
            self._lowest = min(self._lowest, earned)
            error = float(np.std(progress.returns)) / math.sqrt(len(progress.returns))
            self._has_risen = earned > self._lowest + _CLEAR_RISE * error
            return True
        return (
            not best or best.is_evaluated or best.mean_return is None or earned >= best.mean_return
        )


def final_check(
    source: RolloutSource,
    instances: int,
    progress: Progress,
    seed: int,
    deadline: float,
    latest: Checkpoint,
    best: Checkpoint | None,
) -> tuple[Checkpoint, Checkpoint] | None:
    """Play a few episodes on training's envs. Gives `latest` with its way to act, and the best.

    None if that would cost too much, or if it cannot be finished.
    """
    if progress.episodes < FEWEST_EPISODES:
        return None
    episodes = instances * math.ceil(_EPISODES / instances)
    steps = episodes * latest.snapshot.normalizer.spec.usual_agents * np.mean(progress.lengths)
    collecting = sum(progress.phase_seconds.values()) - progress.phase_seconds["learning"]
    if steps > _SHARE_OF_STEPS * source.steps and steps * collecting > _SECONDS * progress.steps:
        return None
    # The likeliest actions may go round in a circle for ever.
    match = EvalSpec(episodes, seed, max_steps=2 * max(progress.lengths), stride=_STRIDE)
    counted, training = source.steps, Expected.of(progress.returns)

    def played(checkpoint: Checkpoint, expected: Expected) -> Evaluation | None:
        try:
            return play_the_better_way(
                source, instances, checkpoint.snapshot, match, expected, deadline
            )
        except OutpaceError:  # The run is saved, and this is no reason to fail it.
            return None
        finally:
            source.steps = counted

    if (last := played(latest, training)) is None:
        return None
    latest = replace(latest, sample=last.sample)
    if best is None or best.mean_return is None:
        return latest, latest
    at_its_peak = training._replace(mean=best.mean_return)
    if not at_its_peak.is_missed_by(last):
        return latest, latest
    # That return was earned at another time, when the task may have been easier.
    if (rival := played(best, at_its_peak)) is None:
        return latest, best
    is_better = rival.mean_return > last.mean_return
    return latest, replace(best, sample=rival.sample) if is_better else latest
