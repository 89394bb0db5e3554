"""Convert rows of numbers to actions in the env's action space."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from outpace_worker.spec import NUMBERS, Field, Spec, spans

Decode = Callable[[Any], Any]

UNBOUNDED = 1e18  # Larger bounds count as infinite: envs often use a dtype's maximum for that.


def idle_action(spec: Spec) -> np.ndarray[Any, Any]:
    """Return the action to take when the policy has chosen none: the valid one nearest zero."""
    bounds = (pair for field in spec.actions for pair in zip(field.low, field.high))
    return np.array([min(max(0.0, low), high) for low, high in bounds])


def random_rows(fields: Sequence[Field], count: int, seed: int) -> np.ndarray[Any, Any]:
    """Sample valid values uniformly. An unbounded side ends 1 from the valid value nearest zero."""
    rng = np.random.RandomState(seed)
    parts = [np.zeros((count, 0))]
    for field in fields:
        low, high = np.array(field.low, np.float64), np.array(field.high, np.float64)
        if field.kind == NUMBERS:
            nearest_zero = np.clip(0.0, low, high)
            low = np.where(low < -UNBOUNDED, nearest_zero - 1, low).clip(low, None)
            high = np.where(high > UNBOUNDED, nearest_zero + 1, high).clip(None, high)
            values = rng.uniform(low, high, (count, field.size))
            parts.append(values if np.dtype(field.dtype).kind == "f" else np.rint(values))
        else:
            parts.append(np.floor(rng.uniform(low, high + 1, (count, field.size))))
    return np.concatenate(parts, axis=1)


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
