"""Find and check the action mask, wherever the env puts it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.slots import Observations
from outpace_worker.errors import EnvError, UsageError, raise_env_error
from outpace_worker.spec import NUMBERS, Spec

KEY = "action_mask"
MASK_METHOD = "action_masks"


def is_observed(spec: Spec) -> bool:
    """Return whether the mask is a field of the observation, as in PettingZoo and RLlib."""
    size = sum(field.size for field in spec.observations if field.path[:1] == (KEY,))
    return 0 < size == sum(spec.branches)


def call_mask_method(method: Any) -> Any:
    try:
        return method()
    except Exception as error:
        raise_env_error(error, f"{MASK_METHOD}()", None)


class MaskReader:
    """Converts an env's masks to rows of `invalid_actions`."""

    def __init__(self, spec: Spec) -> None:
        # Until a mask has been seen, runners look for one only in steps that have an `info`.
        self.is_in_use = is_observed(spec)
        self._spec = spec
        self._is_observed = self.is_in_use
        self._branch_starts = np.cumsum([0, *spec.branches])[:-1]
        self._choices = sum(spec.branches)

    def find(self, observation: Any, info: Any, method: Any = None) -> Any:
        mask = info.get(KEY) if isinstance(info, Mapping) else None
        if mask is None and self._is_observed:
            mask = observation[KEY]
        return call_mask_method(method) if mask is None and method else mask

    def write(self, target: Observations, row: int, mask: Any, is_final: bool = False) -> None:
        if mask is None:
            target.invalid_actions[row] = False
            return
        if self._spec.action_delay or self._spec.action_repeat > 1:
            fix = "action_delay=0" if self._spec.action_delay else "action_repeat=1"
            raise UsageError(
                "The env masks its actions, and one that is delayed or repeated may be forbidden "
                f"by the time it is taken. Use {fix}, or action_masks=false."
            )
        self.is_in_use = True
        target.invalid_actions[row] = self.invalid_actions(mask, is_final)

    def invalid_actions(self, mask: Any, is_final: bool = False) -> np.ndarray[Any, Any]:
        """Invert and check a mask. A final state's mask may allow nothing, and is then ignored."""
        try:
            allowed = self._flatten(mask)
        except (TypeError, ValueError):
            allowed = np.zeros(0)
        if len(allowed) != self._choices or ((allowed != 0) & (allowed != 1)).any():
            raise EnvError(
                f"the action mask is {mask!r:.80}, but it needs {self._choices} values, true or "
                "false, one for each choice. If it is something else, use action_masks=false."
            )
        invalid_actions = allowed == 0
        is_blocked = np.logical_and.reduceat(invalid_actions, self._branch_starts)
        if is_blocked.any():
            if not is_final:
                raise EnvError(
                    "the action mask forbids every choice of an action. Allow at least one, "
                    "or end the episode."
                )
            invalid_actions &= ~is_blocked.repeat(self._spec.branches)
        return np.asarray(invalid_actions)

    def _flatten(self, mask: Any) -> np.ndarray[Any, Any]:
        """Accept one array, an array for each branch, or a dict or tuple shaped like the action."""
        if not isinstance(mask, Mapping):
            return _concatenate(mask)
        parts = []
        for field in self._spec.actions:
            part: Any = mask
            for key in field.path:
                part = part.get(key) if isinstance(part, Mapping) else part and part[key]
            if field.kind != NUMBERS:
                parts.append(np.ones(sum(field.choices)) if part is None else _concatenate(part))
        if not {field.path[:1] for field in self._spec.actions} >= {(key,) for key in mask}:
            raise ValueError("the mask has a key that the action space lacks")
        return np.concatenate(parts)


def replace_invalid_actions(
    envs: Any, ids: np.ndarray[Any, Any], rows: Any
) -> np.ndarray[Any, Any]:
    """Replace each invalid choice in these random actions with the next valid one."""
    spec, invalid_actions = envs.spec, envs.slots.current.invalid_actions[ids]
    if not invalid_actions.any():
        return np.asarray(rows)
    rows, first = np.array(rows), 0
    branches = zip(spec.branch_lows, spec.branches)
    for column, (low, choices) in enumerate(branches, spec.continuous_size):
        candidates = (rows[:, column, None] - low + np.arange(choices)).astype(np.int64) % choices
        nearest = np.take_along_axis(invalid_actions, first + candidates, 1).argmin(axis=1)
        rows[:, column] = low + candidates[np.arange(len(rows)), nearest]
        first += choices
    return np.asarray(rows)


def _concatenate(mask: Any) -> np.ndarray[Any, Any]:
    if isinstance(mask, (list, tuple)) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_concatenate(part) for part in mask if part is not None])
    return np.asarray(to_numpy(mask), np.float64).ravel()
