"""Check what an env observes and copy it into arrays, at once, since envs reuse theirs."""

from __future__ import annotations

import logging
from functools import reduce
from operator import getitem
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.images import copy_image, from_screen, to_stored
from outpace_worker.envs.rounding import PATIENCE, RoundingCheck
from outpace_worker.envs.slots import Observations, Slots
from outpace_worker.errors import EnvError
from outpace_worker.spec import LARGEST, NUMBERS, Field, Spec, name_of, spans

log = logging.getLogger("outpace")

Write = Callable[[Any], None]
SAID_ONCE = " This is said once."  # It ends a warning, and a report that quotes one drops it.
_LARGEST_EXACT = 2.0**53  # Of the integers that float64 holds.
_SLACK = 1e-3  # For a pixel that arithmetic has left just outside a byte's range.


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
        self._first_texts: dict[tuple[str | int, ...], str] = {}
        self._rounding = {field.path: _rounding_check(field) for field in spec.observations}

    def to_row(self, target: Observations, row: int) -> Write:
        """A function that writes one env's observation."""
        writes = [
            self._number_writer(field, target.vector[row, span].reshape(field.shape))
            for field, span in zip(self._spec.sensed_vectors, spans(self._spec.sensed_vectors))
        ]
        writes += [
            self._image_writer(field, images[row])
            for field, images in zip(self._spec.images, target.images)
        ]
        return self._joined(writes)

    def to_final(self, slots: Slots, trajectory: int) -> Callable[[Any, Any], bool]:
        """A function that writes an episode's last observation, and says whether it could.

        No value is learnt from the one after a termination, so there the one before will do.
        """
        write = self.to_row(slots.final, trajectory)

        def write_final(observation: Any, terminated: Any) -> bool:
            try:
                write(observation)
            except EnvError:
                if terminated:
                    slots.keep_as_final(trajectory)
                    return False
                if observation is None:
                    raise EnvError(
                        "a truncated step has no observation. Its value is needed, since the "
                        "episode could have gone on. Return it, or return terminated=True."
                    ) from None
                raise
            return True

        return write_final

    def to_all_rows(self, target: Observations) -> Write:
        """A function that writes a vector env's batch of observations."""
        rows = len(target.vector)
        writes = [
            self._number_writer(field, target.vector[:, span].reshape(rows, *field.shape))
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
            for path in self._spec.text_paths:
                self._follow_text(observation, path)

        return write

    def _follow_text(self, observation: Any, path: tuple[str | int, ...]) -> None:
        """A text that is always the same tells nothing. One that changes may be the task."""
        try:
            texts = reduce(getitem, path, observation)
        except (LookupError, TypeError):
            return
        for text in map(str, texts if isinstance(texts, (list, tuple)) else [texts]):
            if text != self._first_texts.setdefault(path, text) and path not in self._warned:
                self._warned.add(path)
                log.warning(
                    "%s changes, but it is text, which the policy does not see. If it matters, "
                    "wrap the env to give it as numbers.",
                    name_of(path),
                )

    def _number_writer(self, field: Field, target: np.ndarray[Any, Any]) -> Write:
        shape = target.shape
        usual: object = object()  # The dtype of the last NumPy array that was accepted.

        def write(value: Any) -> None:
            nonlocal usual
            # Assignment alone would broadcast a wrong shape, and drop an imaginary part.
            if getattr(value, "dtype", None) is not usual or value.shape != shape:
                array = _as_array(value, field)
                if array.shape != shape and not (field.size == 1 and array.size == target.size):
                    raise _wrong_shape(field, array.shape, shape)
                if isinstance(value, (np.ndarray, np.generic)) and value.dtype is array.dtype:
                    usual = array.dtype
                value = array.reshape(shape)
            target[...] = value

        def write_long_integers(value: Any) -> None:
            write(value)
            if abs(target).max() >= _LARGEST_EXACT and np.isfinite(target).all():
                given = _as_array(value, field).reshape(-1, field.size).T
                self._rounding[field.path].see(given, given.astype(np.float64))

        is_long = field.kind == NUMBERS and field.dtype in ("int64", "uint64")
        is_vast = is_long and max(map(abs, field.low + field.high), default=0) >= _LARGEST_EXACT
        return write_long_integers if is_vast else write

    def _image_writer(self, field: Field, target: np.ndarray[Any, Any]) -> Write:
        low, high = with_slack(field.low[0], field.high[0])
        any_byte_fits = low <= 0 and high >= 255

        def write(value: Any) -> None:
            image = _as_array(value, field)
            if image.shape not in (field.shape, field.screen or None):
                raise _wrong_shape(field, image.shape, field.shape)
            if not (any_byte_fits and image.dtype == np.uint8):
                with np.errstate(all="ignore"):  # The env may have told NumPy to raise.
                    image = self._checked(image, field, low, high)
            if image.shape != field.shape:
                image = from_screen(image, field)
            copy_image(target, to_stored(image.astype(target.dtype, copy=False), field))

        return write

    def _checked(self, image: Any, field: Field, low: float, high: float) -> Any:
        """The image in its stored type."""
        least, most = float(image.min()), float(image.max())
        to_bytes = field.stored_dtype == "uint8"
        for value in (least, most):
            if not abs(value) <= LARGEST:
                raise EnvError(not_finite("a pixel of " + field.name(), value))
            if to_bytes and not -_SLACK <= value <= 255 + _SLACK:
                raise EnvError(
                    f"a pixel of {field.name()} is {value:g}, but the image is declared as "
                    f"{field.dtype}, and a byte holds only 0 to 255. Declare a float32 Box with "
                    "the image's true bounds, or bring it into that range."
                )
            if not low <= value <= high:
                name = "A pixel of " + field.name()
                self._warn(field, out_of_bounds(name, value, field.low[0], field.high[0]))
        if np.can_cast(image.dtype, field.stored_dtype) or (to_bytes and image.dtype.kind != "f"):
            return image.astype(field.stored_dtype, copy=False)
        is_fractions = to_bytes and least >= 0 and most <= 1 < field.high[0] and np.any(image % 1)
        kept = (image * 255 if is_fractions else image).astype(np.float32)
        kept = np.rint(kept).astype(np.uint8) if to_bytes else kept
        if is_fractions:  # Rounding would leave a black picture.
            self._warn(
                field,
                f"{field.name()} is declared as bytes but holds fractions from 0 to 1, which are "
                "read as 0 to 255. Declare a float32 Box from 0 to 1.",
            )
        scale = 255 if is_fractions or not (least or most) else 1  # Black is black at any scale.
        self._rounding[field.path].see(_by_channel(image, field), _by_channel(kept, field), scale)
        return kept

    def _warn(self, field: Field, message: str) -> None:
        if field.path not in self._warned:
            self._warned.add(field.path)
            log.warning(message, extra={"topic": field.name()})


def _rounding_check(field: Field) -> RoundingCheck:
    if not (field.axes and field.stored_dtype == "uint8"):
        return RoundingCheck(field.name(), "Subtract a constant, to bring them near zero.")
    # Where the space itself says that the range is small, no brighter frame will come.
    patience = PATIENCE if field.high[0] > 1 else 0
    return RoundingCheck(field.name(), "Declare a float32 Box, not one of bytes.", patience)


def _by_channel(image: np.ndarray[Any, Any], field: Field) -> np.ndarray[Any, Any]:
    channels = np.moveaxis(image, field.axes.index("C"), 0) if "C" in field.axes else image[None]
    return np.ascontiguousarray(channels).reshape(len(channels), -1)


def _batched(field: Field, writes: list[Write]) -> Write:
    def write(batch: Any) -> None:
        if not isinstance(batch, (list, tuple)):
            batch = _as_array(batch, field)
        if not getattr(batch, "ndim", 1) or len(batch) != len(writes):
            raise _wrong_shape(field, np.shape(batch), (len(writes), *field.shape))
        for instance, (write_one, image) in enumerate(zip(writes, batch)):
            try:
                write_one(image)
            except EnvError as error:
                error.instance = instance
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


def _as_array(value: Any, field: Field) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(value if type(value) in (int, np.ndarray) else to_numpy(value))
        if array.dtype.kind in "OV" and value is not None:  # Such as Decimal, or JAX's bfloat16.
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise _not_numbers(field, value) from None
    if array.dtype.kind not in "biuf":
        raise _not_numbers(field, value)
    return array


def _not_numbers(field: Field, value: Any) -> EnvError:
    shown = " ".join(repr(value).split())
    return EnvError(
        f"{field.name()} is {shown:.80}, not numbers of shape {field.shape}. "
        "Return what the observation space declares."
    )


def _wrong_shape(field: Field, found: tuple[int, ...], wanted: tuple[int, ...]) -> EnvError:
    return EnvError(
        f"{field.name()} has shape {found}, but the observation space says {wanted}. "
        "Change one to match the other."
    )
