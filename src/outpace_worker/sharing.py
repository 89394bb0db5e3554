"""Find out whether two copies in one process share state, as clients of a global engine do."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from . import wire
from .actions import random_rows
from .launch import Launcher
from .repeats import ONLY, Replay, same
from .seeds import save_globals

_OTHERS_STEPS = 3  # Between two of the first copy's.
_JUMP = 2.0


def are_apart(launcher: Launcher, steps: int, show_life: Callable[[bytes], None]) -> bool:
    """Play the first copy alone, make a second, and play the first again with that one between.

    To draw from the same global generator is not to share state.
    """
    played = Replay(launcher, steps, show_life)
    alone, again = played(), played()
    show_life(wire.MAKING)
    launcher.grow(2)
    second = launcher.over(slice(1, 2))
    others_rows = random_rows(launcher.spec.actions, steps * _OTHERS_STEPS, seed=2)

    def disturb(step: int) -> None:
        restore = save_globals()
        if step == 0:
            second.reset(seed=2)
        for row in others_rows[step::steps]:
            second.step(ONLY, row[None])
        restore()

    if same(alone, again):
        # Twice, since an env that ignores its seed can repeat by chance.
        return same(alone, played(disturb)) or same(alone, played(disturb))
    return not _jumps(played(disturb), [alone, again])


def _jumps(disturbed: np.ndarray[Any, Any], alone: list[np.ndarray[Any, Any]]) -> bool:
    """For an env that does not repeat: whether some number now moves further than it ever did."""
    usual = np.concatenate([np.abs(np.diff(run, axis=0)) for run in alone]).max(axis=0)
    moves = np.median(np.abs(np.diff(disturbed, axis=0)), axis=0)
    is_telling = len(disturbed) > 4  # A few steps could differ by chance.
    return is_telling and bool(np.any((moves > _JUMP * usual) & (usual > 0)))
