"""The schedule of learning from an expert or from demonstrations.

An expert plays first. The policy is then pretrained on all that it has been shown, and takes over.
For a while it only imitates, and the critic catches up. Then imitation's weight falls to zero.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from statistics import fmean, pstdev

import numpy as np

from outpace.algorithms.base import ImitationStage, Learner
from outpace.config.schema import Config
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout
from outpace.run.budget import Budget
from outpace.run.progress import WINDOW, Progress
from outpace.utils.format import counted

# The expert plays whole episodes if it can, so that its return is known.
_MIN_EXPERT_STEPS, _MAX_EXPERT_STEPS = 1000, 10_000
_BUDGET_SHARE = 0.25  # The most that the expert's own play may take, and also pretraining.
_PRETRAINING_ROUND = 100  # Gradient steps between two checks of the time limit.
_MIN_ROUNDS, _MAX_ROUNDS, _STEPS_FOR_EACH_ROUND = 15, 200, 400
_FULL_WEIGHT_STEPS = 2000
_HALF_LIFE = 1000  # The steps in which the weight halves or doubles.
_MIN_WEIGHT = 0.002
_NEW_CRITIC_STEPS = 50_000
_COMPARED_EPISODES = 10
_COST_OF_NOISE = 0.3  # Of the expert's return: what noise on continuous actions may cost a clone.

log = logging.getLogger("outpace")


class Imitation:
    def __init__(
        self,
        config: Config,
        budget: Budget,
        progress: Progress,
        learner: Learner,
        demonstrated_steps: int,
        announce: Callable[[dict[str, object]], None],
    ) -> None:
        self._config, self._budget, self._progress = config, budget, progress
        self._learner, self._announce = learner, announce
        self._demonstrated_steps = demonstrated_steps
        self._has_warned = False
        self._returns_by_instance: defaultdict[int, list[float]] = defaultdict(list)
        is_continuous = learner.snapshot().normalizer.spec.continuous_size
        self._cost_of_noise = _COST_OF_NOISE if is_continuous else 0.0
        if self.needs_pretraining:
            progress.imitation_weight = 1.0
        self._tell_learner()

    @property
    def needs_pretraining(self) -> bool:
        return self._progress.pretrained_at is None

    @property
    def expert_plays(self) -> bool:
        return self.needs_pretraining and self._config.expert is not None

    @property
    def has_ended(self) -> bool:
        return not self._progress.imitation_weight

    def expert_has_played_enough(self, steps: int, seconds: float) -> bool:
        budget, progress = self._budget, self._progress
        has_episodes = len(self._returns_by_instance) >= progress.plan["envs"]
        return (
            (has_episodes and steps >= _MIN_EXPERT_STEPS)
            or steps >= min(_MAX_EXPERT_STEPS, _BUDGET_SHARE * budget.steps)
            or self._is_late(seconds)
        )

    def observe(self, rollout: Rollout, episodes: list[Episode]) -> list[Episode]:
        """Return the episodes that are the policy's own."""
        if rollout.spec.has_expert and not (self.has_ended or self._has_warned):
            given = rollout.expert_actions[: rollout.size]
            self._has_warned = not np.array_equal(given, rollout.labels(), equal_nan=True)
            if self._has_warned:
                log.warning("The expert chose an action that the mask forbids. Those are left out.")
        if not self.expert_plays:
            return episodes
        by_instance = self._returns_by_instance
        for episode in episodes:
            by_instance[episode.trajectory // rollout.spec.agents].append(episode.reward)
        if episodes:  # As many from each, or the short ones would count the most.
            rounds = zip(*by_instance.values(), strict=False)
            self._progress.expert_returns = list(chain.from_iterable(rounds))[:WINDOW]
        return []

    def pretrain(self, clock: Callable[[], float], is_halted: Callable[[], bool]) -> None:
        """After a signal, the next session pretrains again."""
        progress, began = self._progress, clock()
        rounds = (self._demonstrated_steps + progress.steps) // _STEPS_FOR_EACH_ROUND
        for _ in range(min(max(rounds, _MIN_ROUNDS), _MAX_ROUNDS)):
            self._learner.pretrain(_PRETRAINING_ROUND)
            if is_halted():
                return
            if self._is_late(clock() - began):
                break
        progress.pretrained_at = progress.steps
        self._tell_learner()
        if self._config.expert is not None:
            returns = progress.expert_returns
            played = "ended no episode, so its return is unknown"
            if returns:
                played = f"got {fmean(returns):,.5g} over {counted(len(returns), 'episode')}"
            self._say(
                f"The expert {played}. The policy has cloned it, and now plays while the expert "
                "labels its steps."
            )

    def advance(self, steps: int) -> None:
        """Adjust imitation's weight after an update on `steps` env steps."""
        if not self.has_ended and self._age > _FULL_WEIGHT_STEPS:
            self._follow_returns(steps)
        self._tell_learner()

    @property
    def _age(self) -> int:
        """The steps since the policy took over."""
        progress = self._progress
        return 0 if progress.pretrained_at is None else progress.steps - progress.pretrained_at

    def _follow_returns(self, steps: int) -> None:
        """Lower the weight while the policy keeps up with the expert, and raise it otherwise."""
        progress, age = self._progress, self._age
        change = (0.5 if self._has_caught_up() else 2.0) ** min(steps / _HALF_LIFE, 10)
        # The limit falls in any case, since the expert may know what the policy cannot see.
        weight = min(progress.imitation_weight * change, _FULL_WEIGHT_STEPS / age)
        progress.imitation_weight = max(weight, _MIN_WEIGHT)
        if weight < _MIN_WEIGHT and age >= _NEW_CRITIC_STEPS:
            progress.imitation_weight = 0.0
            self._say("Imitation has ended. The policy now learns only from rewards.")

    def _has_caught_up(self) -> bool:
        ours, theirs = self._progress.returns[-_COMPARED_EPISODES:], self._progress.expert_returns
        if not (ours and theirs):
            return False
        error = pstdev(theirs) / math.sqrt(len(ours))
        return fmean(ours) >= fmean(theirs) - error - self._cost_of_noise * abs(fmean(theirs))

    def _is_late(self, seconds: float) -> bool:
        return not self._config.deterministic and seconds >= _BUDGET_SHARE * self._budget.seconds

    def _tell_learner(self) -> None:
        weight, is_critic_new = self._progress.imitation_weight, self._age < _NEW_CRITIC_STEPS
        self._learner.imitate(ImitationStage(weight, self.expert_plays, is_critic_new))

    def _say(self, message: str) -> None:
        self._announce(self._progress.add_decision("imitation", message))
