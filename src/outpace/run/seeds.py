"""What the runs of several seeds say together: a median, and an interval for it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from outpace.run.history import Row

_CONFIDENCE = 0.95
_BAND_POINTS = 200


class Band(NamedTuple):
    x: list[float]
    median: list[float]
    low: list[float]
    high: list[float]


def median_and_interval(by_seed: Any) -> tuple[Any, Any, Any]:
    """Along the first axis, without NaNs. The ends are seeds' own values: it assumes no shape."""
    ordered = np.sort(by_seed, axis=0)  # NaNs come last.
    seeds = np.isfinite(ordered).sum(axis=0, keepdims=True)
    outside = np.vectorize(_left_out)(seeds)
    below, above, low, high = (
        np.take_along_axis(ordered, index, axis=0)[0]
        for index in ((seeds - 1) // 2, seeds // 2, outside, seeds - 1 - outside)
    )
    return (below + above) / 2, low, high


def confidence(seeds: int, left_out: int | None = None) -> float:
    """How often the interval holds the true median. With under six seeds it is less than 95%."""
    left_out = _left_out(seeds) if left_out is None else left_out
    return 1 - 2 * sum(math.comb(seeds, below) for below in range(left_out + 1)) / (1 << seeds)


def band(runs: Sequence[Sequence[Row]], x: str, y: str, have_ended: Sequence[bool]) -> Band | None:
    """The curve of column `y` against column `x`, of the seeds that have come so far.

    A run that has ended keeps its last value, or else the curve's end would be of the slow seeds.
    """
    points = [np.array([(row[x], row[y]) for row in rows if y in row]).T for rows in runs]
    curves = [
        (each[0], each[1], ended)
        for each, ended in zip(points, have_ended, strict=True)
        if each.size
    ]
    if not curves:
        return None
    grid = curves[0][0]
    if len(curves) > 1:
        start, end = max(xs[0] for xs, _, _ in curves), max(xs[-1] for xs, _, _ in curves)
        grid = np.linspace(start, end, _BAND_POINTS)
    by_seed = [np.interp(grid, xs, ys, right=None if ended else np.nan) for xs, ys, ended in curves]
    return Band(grid.tolist(), *(each.tolist() for each in median_and_interval(by_seed)))


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Of the settings that several runs have, those that are not the same in all of them."""
    keys = dict.fromkeys(key for each in settings for key in each)

    def differs(key: str) -> bool:
        values = {repr(each[key]) for each in settings if key in each}
        is_missing = key.startswith("env_args.") and not all(key in each for each in settings)
        return len(values) > 1 or is_missing

    return list(filter(differs, keys))


@cache
def _left_out(seeds: int) -> int:
    """How many of the lowest seeds, and of the highest, are outside the interval."""
    count = 0
    while confidence(int(seeds), count + 1) >= _CONFIDENCE:
        count += 1
    return count
