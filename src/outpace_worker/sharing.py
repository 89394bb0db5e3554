"""Find out whether two copies in one process share state, as clients of a global engine do."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from . import wire
from .actions import random_rows
from .launch import Launcher
from .repeats import Replay, same, step_all
from .seeds import save_globals

_OTHERS_STEPS = 3  # Between two of the first copy's.
_JUMP = 2.0
_LITTLE_NOISE, _STRAY = 0.05, 20.0


def are_apart(launcher: Launcher, steps: int, show_life: Callable[[bytes], None]) -> bool:
    """Play the first copy alone, make a second, and play the first again with that one between.

    To draw from the same global generator is not to share state.
    """
    played = Replay(launcher, steps, show_life)
    alone = [played(), played()]
    is_exact = same(*alone)
    alone += [] if is_exact else [played()]
    show_life(wire.MAKING)
    launcher.grow(2)
    second = launcher.over(slice(1, 2))
    others_rows = random_rows(launcher.spec.actions, steps * _OTHERS_STEPS, seed=2)

    def disturb(step: int) -> None:
        restore = save_globals()
        if step == 0:
            second.reset(seed=2)
        for row in others_rows[step::steps]:
            step_all(second, row)
        restore()

    # Twice, since an env that ignores its seed can repeat, or stray, by chance.
    if is_exact:
        return same(alone[0], played(disturb)) or same(alone[0], played(disturb))
    disturbed = played(disturb)
    has_strayed = _strays(disturbed, alone) and _strays(played(disturb), alone)
    return not (has_strayed or _jumps(disturbed, alone))


def _strays(disturbed: np.ndarray[Any, Any], alone: list[np.ndarray[Any, Any]]) -> bool:
    """For an env with a little noise: whether some number that nearly repeats now does not."""
    steps = min(map(len, [disturbed, *alone]))
    usual = np.stack([run[:steps] for run in alone])
    noise = np.ptp(usual, axis=0).max(axis=0)
    nearly_repeats = noise < _LITTLE_NOISE * np.ptp(usual[0], axis=0)
    gaps = np.abs(disturbed[:steps] - usual[0]).max(axis=0)
    # A reward or a flag can repeat exactly for a while by chance, so some noise must be seen.
    return bool(np.any(nearly_repeats & (noise > 0) & (gaps > _STRAY * noise)))


def _jumps(disturbed: np.ndarray[Any, Any], alone: list[np.ndarray[Any, Any]]) -> bool:
    """For an env that does not repeat: whether some number now moves further than it ever did."""
    usual = np.concatenate([np.abs(np.diff(run, axis=0)) for run in alone]).max(axis=0)
    moves = np.median(np.abs(np.diff(disturbed, axis=0)), axis=0)
    is_telling = len(disturbed) > 4  # A few steps could differ by chance.
    return is_telling and bool(np.any((moves > _JUMP * usual) & (usual > 0)))
