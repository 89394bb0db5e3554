"""Test whether env instances in separate processes interfere, as clients of one server do."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from outpace.utils.jit import Array
from outpace_worker.checks.shared_state import INDEPENDENT, SHARED, UNREPEATABLE

_REPLAYED_STEPS = 12
_MIN_STEPS, _MAX_STEPS, _SECONDS = 48, 288, 8.0
_SLOW_RESET = 0.05
_MIN_Z = 5.0  # By chance, about once in three million tries for each number that is observed.
_MAX_COLUMNS = 64

Ask = Callable[..., Any]  # Puts a question to the instance with this index.


def verdict(ask: Ask, is_thorough: bool) -> str:
    """A replay proves independence. An env that does not repeat can only be proved SHARED."""

    def replay(is_disturbed: bool) -> list[Array]:
        ask(0, "begin", 1)
        seen = []
        for step in range(_REPLAYED_STEPS):
            if is_disturbed and step % 4 == 1:
                ask(1, "begin", 2) if step == 1 else ask(1, "transition")
                ask(1, "transition")
            seen.append(ask(0, "transition")[1])
        return seen

    if np.array_equal(replay(False), replay(True), equal_nan=True):
        return INDEPENDENT
    return SHARED if is_thorough and _is_disturbed(ask) else UNREPEATABLE


def _is_disturbed(ask: Ask) -> bool:
    """The second instance acts before a random half of the first one's steps. Do those differ?"""
    rng, began = np.random.default_rng(0), time.perf_counter()
    ask(1, "begin", 3)
    durations = [time.perf_counter() - began]
    resets = durations[0] < _SLOW_RESET
    transitions = []
    treated: list[bool] = []
    while len(treated) < _MAX_STEPS:
        for is_treated in rng.permutation(_MIN_STEPS) % 2 == 1:
            now = time.perf_counter()
            until = now + 1.2 * median(durations)
            if is_treated:
                if resets:
                    ask(1, "begin", 4 + len(treated))
                ask(1, "transition")
                durations.append(time.perf_counter() - now)
            # The same pause before every step, since a simulator may run in real time.
            time.sleep(max(0.0, until - time.perf_counter()))
            transitions.append(ask(0, "transition"))
            treated.append(is_treated)
        inputs, outputs = map(np.array, zip(*transitions, strict=True))
        if z_score(inputs, outputs, np.array(treated)) > _MIN_Z:
            return True
        if time.perf_counter() - began > _SECONDS:
            break
    return False


def z_score(inputs: Array, outputs: Array, treated: Array) -> float:
    """How much harder the treated steps are to predict than the others, as a z-score.

    A step's outputs are predicted by those of the untreated step with the nearest inputs. The
    errors of each column are compared by rank (the Mann-Whitney test).
    """
    from scipy.spatial.distance import cdist
    from scipy.stats import rankdata

    inputs, outputs = _varying(inputs), _varying(outputs)
    distances = cdist(inputs, inputs) if inputs.size else np.zeros((len(treated),) * 2)
    distances += np.random.default_rng(0).uniform(0, 1e-6, distances.shape)  # To break ties.
    np.fill_diagonal(distances, np.inf)
    distances[:, treated] = np.inf
    errors = np.abs(outputs - outputs[distances.argmin(axis=1)]).round(4)
    ranks = rankdata(errors, axis=0)
    ranks = ranks[:, ranks.std(axis=0) > 0]
    spread = ranks.std(axis=0) * np.sqrt(1 / treated.sum() + 1 / (~treated).sum())
    gaps = ranks[treated].mean(axis=0) - ranks[~treated].mean(axis=0)
    return float((gaps / spread).max(initial=0.0))


def _varying(table: Array) -> Array:
    """Its columns that vary, scaled. Of too many, every nth is kept, counted from the last."""
    table = np.nan_to_num(table, posinf=0, neginf=0)
    table = table[:, table.std(axis=0) > 0]
    table = table[:, :: -(1 + table.shape[1] // _MAX_COLUMNS)]
    return np.asarray(table / table.std(axis=0))
