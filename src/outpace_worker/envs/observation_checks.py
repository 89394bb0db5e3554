"""The checks and messages that vector fields and image fields share."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.errors import EnvError
from outpace_worker.spec import FLOAT32_MAX, Field

SHOWN_ONCE = " This warning is shown only once."  # Reports that quote a warning remove this.


def with_tolerance(low: Any, high: Any) -> tuple[Any, Any]:
    """Widen bounds to allow for float32 rounding, and make them finite so that infinity fails."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    return (
        np.maximum(low - 1e-6 * np.abs(low), -FLOAT32_MAX),
        np.minimum(high + 1e-6 * np.abs(high), FLOAT32_MAX),
    )


def as_array(value: Any, field: Field) -> np.ndarray[Any, Any]:
    """Convert the value of a field to an array of real numbers, or raise EnvError."""
    try:
        array = np.asarray(value if type(value) in (int, np.ndarray) else to_numpy(value))
        if array.dtype.kind in "OV" and value is not None:  # Such as Decimal, or JAX's bfloat16.
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise _not_numbers(field, value) from None
    if array.dtype.kind not in "biuf":
        raise _not_numbers(field, value)
    return array


def not_finite(name: str, value: float) -> str:
    return (
        f"{name} is {value}, which cannot be trained on. Look in the env for a division by zero "
        "or an unstable simulation, and return a finite number."
    )


def out_of_bounds(name: str, value: float, low: float, high: float) -> str:
    return (
        f"{name} is {value:g}, outside its declared bounds [{low:g}, {high:g}]. "
        f"Correct the observation space or the value.{SHOWN_ONCE}"
    )


def wrong_shape(field: Field, actual: tuple[int, ...], expected: tuple[int, ...]) -> EnvError:
    return EnvError(
        f"{field.name()} has shape {actual}, but the observation space says {expected}. "
        "Change one to match the other."
    )


def _not_numbers(field: Field, value: Any) -> EnvError:
    text = " ".join(repr(value).split())
    return EnvError(
        f"{field.name()} is {text:.80}, not numbers of shape {field.shape}. "
        "Return what the observation space declares."
    )
