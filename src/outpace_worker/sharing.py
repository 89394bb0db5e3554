"""Find out whether two copies in one process share state, as clients of a global engine do."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from . import wire
from .actions import random_rows
from .copies import Copies
from .launch import Launcher
from .seeds import save_globals
from .slots import ENDED

_ONLY = np.zeros(1, np.int64)
_OTHERS_STEPS = 3  # Between two of the first copy's.
_JUMP = 2.0
_MOST_PIXELS = 4096


def are_apart(launcher: Launcher, steps: int, show_life: Callable[[bytes], None]) -> bool:
    """Play the first copy alone, make a second, and play the first again with that one between.

    To draw from the same global generator is not to share state.
    """
    first = launcher.over(slice(1))
    assert isinstance(first, Copies)
    first.autoreset = False
    rows = random_rows(launcher.spec.actions, steps, seed=1)

    def played(between: Callable[[int], None] = lambda _: None) -> np.ndarray[Any, Any]:
        show_life(wire.FIRST_RESET)
        first.begin(0, seed=1)
        first.slots.reward[0] = 0.0
        seen = [_state(first)]
        while len(seen) <= steps and not first.slots.status[0] & ENDED:
            between(len(seen) - 1)
            first.step(_ONLY, rows[len(seen) - 1][None])
            seen.append(_state(first))
        return np.array(seen)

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
            second.step(_ONLY, row[None])
        restore()

    if _same(alone, again):
        # Twice, since an env that ignores its seed can repeat by chance.
        return _same(alone, played(disturb)) or _same(alone, played(disturb))
    return not _jumps(played(disturb), [alone, again])


def _state(copies: Copies) -> np.ndarray[Any, Any]:
    slots = copies.slots
    has_ended = bool(slots.status[0] & ENDED)
    observed = slots.final if has_ended else slots.current
    parts = [array.ravel()[:: 1 + array.size // _MOST_PIXELS] for array in observed.arrays]
    return np.concatenate([*parts, slots.reward])


def _same(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=True)


def _jumps(disturbed: np.ndarray[Any, Any], alone: list[np.ndarray[Any, Any]]) -> bool:
    """For an env that does not repeat: whether some number now moves further than it ever did."""
    usual = np.concatenate([np.abs(np.diff(run, axis=0)) for run in alone]).max(axis=0)
    moves = np.median(np.abs(np.diff(disturbed, axis=0)), axis=0)
    is_telling = len(disturbed) > 4  # A few steps could differ by chance.
    return is_telling and bool(np.any((moves > _JUMP * usual) & (usual > 0)))
