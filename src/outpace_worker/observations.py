"""Check what an env observes and copy it into arrays, at once, since envs reuse theirs."""

from __future__ import annotations

import logging
from typing import Any, Callable

import numpy as np

from .errors import EnvError
from .images import copy_image, from_screen, to_stored
from .slots import Observations
from .spec import LARGEST, Field, Spec, spans

log = logging.getLogger("outpace")

Write = Callable[[Any], None]
SAID_ONCE = " This is said once."  # It ends a warning, and a report that quotes one drops it.


def with_slack(low: Any, high: Any) -> tuple[Any, Any]:
    """Finite bounds that forgive float32 rounding, so that one comparison also catches NaN."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    return (
        np.maximum(low - 1e-6 * np.abs(low), -LARGEST),
        np.minimum(high + 1e-6 * np.abs(high), LARGEST),
    )


def not_finite(name: str, value: float) -> str:
    return (
        f"{name} is {value}, which cannot be trained on. Look in the env for a division by zero "
        "or an unstable simulation, and return a finite number."
    )


def out_of_bounds(name: str, value: float, low: float, high: float) -> str:
    return (
        f"{name} is {value:g}, outside its declared bounds [{low:g}, {high:g}]. "
        f"Correct the observation space or the value.{SAID_ONCE}"
    )


class ObservationWriter:
    """Makes the functions that write observations, and remembers what it has warned of."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._warned: set[tuple[str | int, ...]] = set()

    def to_row(self, target: Observations, row: int) -> Write:
        """A function that writes one env's observation."""
        writes = [
            _number_writer(field, target.vector[row, span].reshape(field.shape))
            for field, span in zip(self._spec.sensed_vectors, spans(self._spec.sensed_vectors))
        ]
        writes += [
            self._image_writer(field, images[row])
            for field, images in zip(self._spec.images, target.images)
        ]
        return self._joined(writes)

    def to_all_rows(self, target: Observations) -> Write:
        """A function that writes a vector env's batch of observations."""
        rows = len(target.vector)
        writes = [
            _number_writer(field, target.vector[:, span].reshape(rows, *field.shape))
            for field, span in zip(self._spec.sensed_vectors, spans(self._spec.sensed_vectors))
        ]
        writes += [
            _batched(field, [self._image_writer(field, image) for image in images])
            for field, images in zip(self._spec.images, target.images)
        ]
        return self._joined(writes)

    def _joined(self, writes: list[Write]) -> Write:
        fields = self._spec.sensed_vectors + self._spec.images
        if not fields[0].path:
            return writes[0]

        def write(observation: Any) -> None:
            for field, write_field in zip(fields, writes):
                write_field(_find(observation, field))

        return write

    def _image_writer(self, field: Field, target: np.ndarray[Any, Any]) -> Write:
        low, high = with_slack(field.low[0], field.high[0])
        any_byte_fits = low <= 0 and high >= 255

        def write(value: Any) -> None:
            image = _as_array(value, field, None)
            if field.screen and image.shape == field.screen:
                image = from_screen(image, field)
            if image.shape != field.shape:
                raise _wrong_shape(field, image.shape, field.shape)
            if not (any_byte_fits and image.dtype == np.uint8):
                image = self._checked(image, field, low, high)
            copy_image(target, to_stored(image.astype(target.dtype, copy=False), field))

        return write

    def _checked(self, image: Any, field: Field, low: float, high: float) -> Any:
        least, most = float(image.min()), float(image.max())
        for value in (least, most):
            if not abs(value) <= LARGEST:
                raise EnvError(not_finite("a pixel of " + field.name(), value))
            if not low <= value <= high:
                name = "A pixel of " + field.name()
                self._warn(field, out_of_bounds(name, value, field.low[0], field.high[0]))
        if field.stored_dtype != "uint8" or image.dtype == np.uint8:
            return image
        if least >= 0 and most <= 1 < field.high[0] and np.any(image % 1):
            # Rounding would leave a black picture, and nobody would know.
            self._warn(
                field,
                f"{field.name()} is declared as bytes but holds fractions from 0 to 1, which are "
                "read as 0 to 255. Declare a float32 Box from 0 to 1.",
            )
            image = image * 255
        return np.rint(image.astype(np.float32)).clip(0, 255)

    def _warn(self, field: Field, message: str) -> None:
        if field.path not in self._warned:
            self._warned.add(field.path)
            log.warning(message, extra={"topic": field.name()})


def _number_writer(field: Field, target: np.ndarray[Any, Any]) -> Write:
    shape = target.shape

    def write(value: Any) -> None:
        # Assignment alone would broadcast a wrong shape in silence.
        if getattr(value, "shape", None) != shape:
            value = _as_array(value, field, np.float64)
            if value.shape != shape and not (field.size == 1 and value.size == target.size):
                raise _wrong_shape(field, value.shape, shape)
            value = value.reshape(shape)
        try:
            target[...] = value
        except (TypeError, ValueError):
            raise _not_numbers(field, value) from None

    return write


def _batched(field: Field, writes: list[Write]) -> Write:
    def write(batch: Any) -> None:
        if len(batch) != len(writes):
            raise _wrong_shape(field, np.shape(batch), (len(writes), *field.shape))
        for copy, (write_one, image) in enumerate(zip(writes, batch)):
            try:
                write_one(image)
            except EnvError as error:
                error.copy = copy
                raise

    return write


def _find(observation: Any, field: Field) -> Any:
    try:
        for key in field.path:
            observation = observation[key]
    except (KeyError, IndexError, TypeError):
        raise EnvError(
            f"{field.name()} is missing. Return every field of the observation space at every step."
        ) from None
    return observation


def _as_array(value: Any, field: Field, dtype: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(value, dtype)
    except (TypeError, ValueError):
        raise _not_numbers(field, value) from None
    if value is None or array.dtype.kind not in "biuf":
        raise _not_numbers(field, value)
    return array


def _not_numbers(field: Field, value: Any) -> EnvError:
    return EnvError(
        f"{field.name()} is {value!r:.80}, not numbers of shape {field.shape}. "
        "Return what the observation space declares."
    )


def _wrong_shape(field: Field, found: tuple[int, ...], wanted: tuple[int, ...]) -> EnvError:
    return EnvError(
        f"{field.name()} has shape {found}, but the observation space says {wanted}. "
        "Change one to match the other."
    )
