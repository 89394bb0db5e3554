"""Load a run's demonstrations, or as many of them as it should hold in memory."""

from __future__ import annotations

from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import numpy as np

from outpace.config.schema import Config
from outpace.data.rollout import Rollout
from outpace.demos.convert import Converter
from outpace.demos.sources import episodes_in
from outpace.nn.policy import NetworkSpec
from outpace.utils.format import counted
from outpace_worker.errors import EnvError, UsageError

_MAX_STEPS = 200_000
_MEMORY_SHARE = 0.1  # Of what is free. A learner may copy them.


class Demonstrations(NamedTuple):
    rollouts: list[Rollout]
    returns: list[float]  # Of each episode. It is empty if some have no rewards.
    description: str

    @property
    def steps(self) -> int:
        return sum(len(rollout.steps()) for rollout in self.rollouts)


def load_demonstrations(config: Config, network: NetworkSpec, free_bytes: int) -> Demonstrations:
    """Each path gets an equal share of the room."""
    spec, paths = network.spec, config.demos or ()
    fitting = int(_MEMORY_SHARE * free_bytes / Rollout.row_bytes(spec, network.rnn_size))
    share = max(1, min(_MAX_STEPS, fitting) // len(paths))
    converter = Converter(spec, network.rnn_size, config.action_masks)
    rollouts, returns, has_rewards, is_whole = [], [], True, True
    for path in paths:
        own, room = list[Rollout](), share
        ticks = (share + 1) * spec.action_repeat
        with closing(episodes_in(path, config.python, ticks, config.seed)) as episodes:
            for name, arrays in episodes:
                try:
                    pieces = converter.rollouts(arrays)
                except EnvError as error:
                    raise UsageError(f"Cannot learn from {name}: {error.problem}") from None
                if pieces:
                    own += pieces
                    returns.append(sum(piece["reward"][piece.steps()].sum() for piece in pieces))
                if (room := room - sum(piece.size for piece in pieces)) <= 0:
                    is_whole = False
                    break
        if not own:
            raise UsageError(f"{path} holds no whole step. Record the demonstrations again.")
        if all(np.isnan(piece.labels()).all() for piece in own):
            raise UsageError(
                f"The masks in {path} forbid every action that was taken. A mask must be true "
                "where an action is allowed."
            )
        has_rewards &= any(piece["reward"].any() for piece in own)
        rollouts += own
    found = Demonstrations(rollouts, list(map(float, returns)) if has_rewards else [], "")
    description = f"Demonstrations: {counted(len(returns), 'episode')}, {found.steps:,} steps, "
    description += (
        f"with a mean return of {fmean(returns):,.5g}."
        if has_rewards
        else "with no rewards, so only the actor learns from them."
    )
    return found._replace(
        description=description + ("" if is_whole else " Any others are left out, to save memory.")
    )
