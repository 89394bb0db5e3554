"""Convert between rows of numbers and actions in the env's action space."""

from __future__ import annotations

from functools import reduce
from operator import getitem
from typing import Any, Callable, Sequence

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.errors import EnvError
from outpace_worker.spec import NUMBERS, Field, Spec, spans

Decode = Callable[[Any], Any]

UNBOUNDED = 1e18  # Larger bounds count as infinite: envs often use a dtype's maximum for that.


def idle_action(spec: Spec) -> np.ndarray[Any, Any]:
    """Return the action to take when the policy has chosen none: the valid one nearest zero."""
    return nearest_zero(spec.actions)


def nearest_zero(fields: Sequence[Field]) -> np.ndarray[Any, Any]:
    bounds = (pair for field in fields for pair in zip(field.low, field.high))
    return np.array([min(max(0.0, low), high) for low, high in bounds])


def random_rows(fields: Sequence[Field], count: int, seed: Any) -> np.ndarray[Any, Any]:
    """Sample valid values uniformly. An unbounded side ends 1 from the valid value nearest zero."""
    rng = seed if isinstance(seed, np.random.RandomState) else np.random.RandomState(seed)
    parts = [np.zeros((count, 0))]
    for field in fields:
        low, high = np.array(field.low, np.float64), np.array(field.high, np.float64)
        if field.kind == NUMBERS:
            middle = nearest_zero([field])
            low = np.where(low < -UNBOUNDED, middle - 1, low).clip(low, None)
            high = np.where(high > UNBOUNDED, middle + 1, high).clip(None, high)
            values = rng.uniform(low, high, (count, field.size))
            parts.append(values if np.dtype(field.dtype).kind == "f" else np.rint(values))
        else:
            parts.append(np.floor(rng.uniform(low, high + 1, (count, field.size))))
    return np.concatenate(parts, axis=1)


def row_of(spec: Spec, action: Any, name: str) -> np.ndarray[Any, Any]:
    """Convert an action of the env's space to a row. `name` is for the error if it is none."""
    try:
        leaves = [reduce(getitem, field.path, action) for field in spec.actions]
        parts = [np.asarray(to_numpy(leaf), np.float64).ravel() for leaf in leaves]
    except (LookupError, TypeError, ValueError):
        parts = []
    if action is None or [len(part) for part in parts] != [field.size for field in spec.actions]:
        raise _not_an_action(spec, name, action)
    return np.asarray(checked_rows(spec, np.concatenate(parts)[None], name)[0])


def checked_rows(spec: Spec, rows: np.ndarray[Any, Any], name: str) -> np.ndarray[Any, Any]:
    """Clip continuous actions to their bounds, as a policy's are. Raise for any other fault."""
    low = [value for field in spec.actions for value in field.low]
    high = [value for field in spec.actions for value in field.high]
    clipped, size = rows.clip(low, high).astype(np.float64), spec.continuous_size
    is_valid = np.isfinite(rows).all(1) & (clipped[:, size:].round() == rows[:, size:]).all(1)
    if not is_valid.all():
        raise _not_an_action(spec, name, rows[is_valid.argmin()].tolist())
    return np.asarray(clipped)


def _not_an_action(spec: Spec, name: str, action: Any) -> EnvError:
    spaces = " and ".join(f"{f.name('action')} in {f.describe_space()}" for f in spec.actions)
    return EnvError(f"{name} is {action!r:.80}, but the env takes {spaces}. Make the two agree.")


def batch_decoder(spec: Spec) -> Decode:
    """Return a function that converts action rows to a vector env's batched action."""
    columns = _column_decoders(spec)
    return lambda rows: _assemble(spec.action_tree, [column(rows) for column in columns])


def each_decoder(spec: Spec) -> Decode:
    """Return a function that converts action rows to a sequence of single actions."""
    columns = [
        _to_arrays(column) if field.kind == NUMBERS and not field.shape else column
        for field, column in zip(spec.actions, _column_decoders(spec))
    ]
    if spec.action_tree == 0:
        return columns[0]
    return lambda rows: [
        _assemble(spec.action_tree, leaves) for leaves in zip(*(column(rows) for column in columns))
    ]


def _column_decoders(spec: Spec) -> list[Decode]:
    return [_column_decoder(field, span) for field, span in zip(spec.actions, spans(spec.actions))]


def _column_decoder(field: Field, span: slice) -> Decode:
    # Every action is a new array, because an env may keep or modify it.
    dtype, shape = np.dtype(field.dtype), (-1, *field.shape)
    if field.kind == NUMBERS and dtype.kind != "f":
        return lambda rows: np.rint(rows[:, span]).astype(dtype).reshape(shape)
    if not field.shape:
        return lambda rows: rows[:, span.start].astype(dtype)
    if not field.path and len(field.shape) == 1:
        return lambda rows: rows.astype(dtype)
    return lambda rows: rows[:, span].astype(dtype).reshape(shape)


def _to_arrays(column: Decode) -> Decode:
    """Give a Box of shape () an array. Indexing the column would give a scalar."""
    return lambda rows: [np.asarray(value) for value in column(rows)]


def _assemble(tree: Any, leaves: Any) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if "dict" in tree:
        return {key: _assemble(child, leaves) for key, child in tree["dict"]}
    return tuple(_assemble(child, leaves) for child in tree["tuple"])


def has_unbounded_action(spec: Spec) -> bool:
    return any(
        abs(bound) >= UNBOUNDED for field in spec.actions for bound in field.low + field.high
    )
