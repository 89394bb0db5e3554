"""Notice env instances whose episodes go on for far longer than any that has ended."""

from __future__ import annotations

from collections import Counter

import numpy as np

from outpace.data.episode import Episode
from outpace.data.rollout import Rollout
from outpace.run.learning_record import LearningRecord

_UNKNOWN_LENGTH = 5000  # The first limit if no episode has ever ended.
_LENGTH_FACTOR, _MIN_LIMIT = 4, 200


def episode_limit(record: LearningRecord) -> int:
    """The limit is multiplied by 1, 2, 1, 4, 1, 2, 1, 8..., so that any episode can still end."""
    usual = max(_MIN_LIMIT, _LENGTH_FACTOR * record.longest_episode)
    attempt = record.resets + 1
    return (usual if record.longest_episode else _UNKNOWN_LENGTH) * (attempt & -attempt)


class EpisodeAges:
    """Each trajectory's steps since the last rollout in which it ended an episode or was paid."""

    def __init__(self) -> None:
        self._ages: Counter[int] = Counter()

    def add(self, rollout: Rollout, episodes: list[Episode]) -> None:
        rows = rollout.steps()
        steps = np.bincount(rollout["trajectory"][rows])
        self._ages.update(dict(enumerate(steps.tolist())))
        paid = np.unique(rollout["trajectory"][rows][rollout["reward"][rows] > 0]).tolist()
        for trajectory in {*paid, *(episode.trajectory for episode in episodes)}:
            self._ages[trajectory] = 0

    def clear(self) -> None:
        self._ages.clear()

    def are_mostly_over(self, limit: int) -> bool:
        over = sum(age > limit for age in self._ages.values())
        return over > 0 and 2 * over >= len(self._ages)
