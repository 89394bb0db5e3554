"""Self-play: some games are against a past snapshot, and their results give a rating.

In the other games the current policy plays both sides, and learns from both.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from outpace.config import stored
from outpace.config.schema import Config
from outpace.data.episode import Episode
from outpace.data.games import Game, Games
from outpace.data.policy_rows import selected
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Opponent, Snapshot
from outpace.run.checkpoints import Checkpoint
from outpace.run.learning_record import CONVERGED, IMPROVING, STALLED, TOO_EARLY
from outpace.run.progress import Progress
from outpace.stalls.evidence import MIN_STEPS
from outpace.training.rating import FIRST_RATING, rating_from, with_match
from outpace_worker.envs.policies import all_columns
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

_MIN_GAMES, _JUDGED_GAMES = 20, 200
# A game counts as zero-sum if the sum of the scores varies this little, beside their difference.
_VARIATION_OF_THE_SUM = 0.25
_MIN_SHARE_OF_EACH_SIGN = 0.25
_GROWTH_BETWEEN_SNAPSHOTS = 1.15  # So ten of them span the last three quarters of the run.
_CLEAR_GAIN, _CLEAR_LOSS = 30, 100  # Elo points. A lead of 30 wins 54% of games.
_MIN_RATED = 100  # Games.


class SelfPlay:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        progress: Progress,
        opponents: list[Checkpoint],
        announce: Callable[[dict[str, object]], None],
    ) -> None:
        """`opponents` is the pool, oldest first. It is changed in place."""
        self._config, self._spec, self._progress = config, spec, progress
        self._opponents, self._announce = opponents, announce
        self._games, self._columns = Games(spec), all_columns(spec)
        self._judged: deque[Game] = deque(maxlen=_JUDGED_GAMES)
        self._last_rewards: deque[float] = deque(maxlen=_JUDGED_GAMES)
        self._ratings = {_id_of(each): each.rating for each in opponents}  # Of dropped ones too.
        self._opponent: Opponent | None = None

    @staticmethod
    def applies(config: Config, spec: Spec) -> bool:
        if config.self_play and not spec.has_two_sides:
            raise UsageError(
                "self_play needs an env with two sides: two agents, two teams in Unity, or names "
                "such as red_0 and blue_0. Name them with --set teams=..., and give no max_agents."
            )
        return spec.has_two_sides and config.self_play is not False

    def for_acting(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, opponent=self._opponent) if self._opponent else snapshot

    def observe(self, rollout: Rollout, episodes: list[Episode]) -> tuple[Rollout, list[Episode]]:
        """Return the steps and the episodes that are the current policy's own."""
        games = self._games.add(episodes)
        if self._progress.rating is None:
            if not self._has_evidence():
                self._judged += games
            self._last_rewards += (each.last_reward for each in episodes if each.last_reward)
            return rollout, episodes
        self._rate(games)
        steps = rollout.steps()
        theirs = steps[rollout["version"][steps] < 0]
        if len(theirs):
            is_kept = np.ones(rollout.size, bool)
            is_kept[theirs] = is_kept[rollout["successor"][theirs]] = False
            rows = np.flatnonzero(is_kept)
            rollout = selected(rollout, rows, self._columns, rollout.rnn_state.shape[1])
        return rollout, [episode for episode in episodes if not episode.opponent]

    def advance(self, snapshot: Snapshot) -> None:
        """After an update, add to the pool if it is time, and choose the next opponent."""
        config, progress, pool = self._config, self._progress, self._opponents
        if progress.rating is None:
            is_contest = (
                self._has_winners_and_losers if self._spec.is_endless else self._is_zero_sum
            )
            if not (config.self_play or is_contest()):
                return
            self._begin()
        if not pool or progress.steps >= self._next_snapshot_at(pool[-1].steps):
            frozen = snapshot.for_evaluation(sample=True).for_acting()
            model_config = stored.model_config(config)
            pool.append(Checkpoint(progress.steps, frozen, model_config, rating=progress.rating))
            self._ratings[_id_of(pool[-1])] = progress.rating
            del pool[: -config.opponents]
        rng, self._opponent = np.random.default_rng([config.seed, progress.steps]), None
        if rng.random() < config.opponent_share:
            chosen, side = pool[rng.integers(len(pool))], rng.integers(2)
            slots = tuple(role.side == side for role in self._spec.roles)
            self._opponent = Opponent(_id_of(chosen), slots, chosen.snapshot.for_evaluation(True))

    def judge(self) -> None:
        """The mean return of a zero-sum game says nothing, so the verdict goes by the rating."""
        progress, record = self._progress, self._progress.learning
        if progress.rating is None:
            return
        record.measure, record.findings, record.random_returns = "rating", [], []
        earlier = [each.rating for each in self._opponents if each.steps < progress.steps / 2]
        rated_games = sum(match[2] for match in progress.matches)
        if not (
            earlier and earlier[-1] and rated_games >= _MIN_RATED and progress.steps >= MIN_STEPS
        ):
            record.state = TOO_EARLY
        elif progress.rating < earlier[-1] - _CLEAR_LOSS:
            record.state = STALLED
            evidence = f"The rating has fallen from {earlier[-1]:,.0f} to {progress.rating:,.0f}."
            fix = "Use --checkpoint best, or train with a lower learning_rate."
            record.findings = [{"kind": "rating_fell", "evidence": evidence, "fix": fix}]
        else:
            record.state = IMPROVING if progress.rating > earlier[-1] + _CLEAR_GAIN else CONVERGED

    def _begin(self) -> None:
        progress, share = self._progress, self._config.opponent_share
        progress.rating = FIRST_RATING
        reason = "" if self._config.self_play else "One side's gain is the other's loss. "
        message = (
            f"{reason}Self-play begins: {share:.0%} of the games are against past snapshots, and "
            f"progress is a rating, from {FIRST_RATING:,.0f}."
        )
        self._announce(progress.add_decision("self_play", message))

    def _next_snapshot_at(self, last: int) -> float:
        every = self._config.opponent_every
        return last + every if every else last * _GROWTH_BETWEEN_SNAPSHOTS

    def _has_evidence(self) -> bool:
        """Stop judging after enough games, or a nearly zero-sum one could start self-play late."""
        is_full = len(self._judged) == _JUDGED_GAMES
        return is_full and any(game.scores[0] != game.scores[1] for game in self._judged)

    def _is_zero_sum(self) -> bool:
        if len(self._judged) < _MIN_GAMES:
            return False
        first, second = np.array([game.scores for game in self._judged]).T
        return bool(np.std(first + second) < _VARIATION_OF_THE_SUM * np.std(first - second))

    def _has_winners_and_losers(self) -> bool:
        signs = np.sign(self._last_rewards)
        rarer = min((signs > 0).mean(), (signs < 0).mean()) if len(signs) >= _MIN_GAMES else 0
        return bool(rarer >= _MIN_SHARE_OF_EACH_SIGN)

    def _rate(self, games: list[Game]) -> None:
        progress, results = self._progress, dict[tuple[float, int], list[float]]()
        for scores, opponents in games:
            side = int(opponents[0] > 0)  # The current policy's.
            if not opponents[side] and (rating := self._ratings.get(opponents[1 - side])):
                points = (1 + float(np.sign(scores[side] - scores[1 - side]))) / 2
                results.setdefault((rating, side), []).append(points)
        for (rating, side), each in results.items():
            progress.matches = with_match(progress.matches, rating, side, each)
        if results and progress.rating is not None:
            progress.rating = rating_from(progress.matches, progress.rating)


def _id_of(opponent: Checkpoint) -> int:
    return opponent.steps + 1
