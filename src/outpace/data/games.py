"""Turn the agents' episodes in a two-sided env into the results of games."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from outpace.data.episode import Episode
from outpace_worker.spec import Spec


class Game(NamedTuple):
    scores: tuple[float, float]  # The mean return on each side.
    opponents: tuple[int, int]  # For each side, the id of the opponent that played it, or 0.


class Games:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._ended: defaultdict[int, dict[int, Episode]] = defaultdict(dict)  # By env instance.

    def add(self, episodes: list[Episode]) -> list[Game]:
        games = []
        for episode in episodes:
            instance, slot = divmod(episode.trajectory, self._spec.agents)
            if self._spec.is_endless:
                games.append(self._by_last_reward(episode, slot))
                continue
            self._ended[instance][slot] = episode
            if episode.is_last:
                games += self._by_returns(self._ended.pop(instance))
        return games

    def _by_last_reward(self, episode: Episode, slot: int) -> Game:
        """Unity does not say who played whom. As in ML-Agents, the last reward says who won."""
        if self._spec.roles[slot].side:
            return Game((-episode.last_reward, episode.last_reward), (0, episode.opponent))
        return Game((episode.last_reward, -episode.last_reward), (episode.opponent, 0))

    def _by_returns(self, by_slot: dict[int, Episode]) -> list[Game]:
        first, second = (
            [episode for slot, episode in by_slot.items() if self._spec.roles[slot].side == side]
            for side in (0, 1)
        )
        if not (first and second):
            return []
        scores = fmean(each.reward for each in first), fmean(each.reward for each in second)
        return [Game(scores, (first[0].opponent, second[0].opponent))]
