"""Each episode's means of the numbers that an env returns in the `info` of its steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.vector_api import FINAL_OBS_KEYS

SUFFIX = ".episode_mean"
_MAX_KEYS = 128  # An env may keep inventing new keys.
_FINAL_KEYS = ("final_info", *FINAL_OBS_KEYS)
_PLAIN = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}


class InfoMeans:
    """A number that comes only with an episode's last step gets no mean."""

    def __init__(self, trajectories: int) -> None:
        self._sums: list[dict[Any, list[float]]] = [{} for _ in range(trajectories)]  # And counts.

    def add(self, trajectory: int, info: Any) -> None:
        """Add a step that does not end its episode."""
        if type(info) is not dict and not isinstance(info, Mapping):
            return
        sums = self._sums[trajectory]
        for key, value in info.items():
            known = sums.get(key)
            if known and type(value) in _PLAIN:  # As below, but ten times as fast.
                number = float(value)
                if number - number == 0:
                    known[0] += number
                    known[1] += 1
            elif getattr(value, "size", 1) == 1:  # Pass quickly over masks and images.
                for name, number in info_numbers({key: value}).items():
                    _add(sums, name, number, 1)

    def clear(self, trajectory: int) -> None:
        self._sums[trajectory] = {}

    def finish(self, trajectory: int, final: dict[str, Any]) -> dict[str, Any]:
        """Return the numbers of an episode's last `info`, followed by the means."""
        sums = self._sums[trajectory]
        if not sums:
            return final
        self.clear(trajectory)
        means = {
            name + SUFFIX: (total + final.get(name, 0.0)) / (count + (name in final))
            for name, (total, count) in sums.items()
        }
        return {**final, **means}


class VectorInfoMeans(InfoMeans):
    """For a vector env, whose `info` has an array for each key, and marks in `_key` who has it."""

    def __init__(self, trajectories: int) -> None:
        super().__init__(trajectories)
        self._columns: dict[str, np.ndarray[Any, Any]] = {}  # A row of sums, and one of counts.

    def add_batch(self, info: Any, counts: np.ndarray[Any, Any], prefix: str = "") -> None:
        """`counts` is true for the instances whose step counts, and does not end an episode."""
        if not isinstance(info, Mapping):  # Old vector envs return a dict for each instance.
            for trajectory in np.flatnonzero(counts).tolist():
                self.add(trajectory, info[trajectory])
            return
        for key, values in info.items():
            name = f"{prefix}{key}"
            if str(key).startswith("_") or name in _FINAL_KEYS:
                continue
            if isinstance(values, Mapping):
                self.add_batch(values, counts & info.get(f"_{key}", True), f"{name}.")
            elif _has_a_number_each(values, counts) and key != "TimeLimit.truncated":
                has_it = counts & info.get(f"_{key}", True) & np.isfinite(values)
                if name not in self._columns and len(self._columns) < _MAX_KEYS:
                    self._columns[name] = np.zeros((2, len(counts)))
                if name in self._columns:
                    sums, numbers = self._columns[name]
                    np.add(sums, values, out=sums, where=has_it)
                    numbers += has_it

    def clear(self, trajectory: int) -> None:
        super().clear(trajectory)
        for column in self._columns.values():
            column[:, trajectory] = 0

    def finish(self, trajectory: int, final: dict[str, Any]) -> dict[str, Any]:
        for name, column in self._columns.items():
            if column[1, trajectory]:
                _add(self._sums[trajectory], name, *column[:, trajectory].tolist())
        return super().finish(trajectory, final)


def _has_a_number_each(values: Any, like: np.ndarray[Any, Any]) -> bool:
    is_array = isinstance(values, np.ndarray)
    return is_array and values.shape == like.shape and values.dtype.kind in "biuf"


def _add(sums: dict[Any, list[float]], name: str, total: float, count: float) -> None:
    if name in sums or len(sums) < _MAX_KEYS:
        known = sums.setdefault(name, [0.0, 0])
        known[0] += total
        known[1] += count
