"""Check an observed image, and write it into an array in its stored form."""

from __future__ import annotations

import logging
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.images import copy_image, from_screen, to_stored
from outpace_worker.envs.observation_checks import (
    as_array,
    not_finite,
    out_of_bounds,
    with_tolerance,
    wrong_shape,
)
from outpace_worker.envs.rounding import PATIENCE, RoundingCheck
from outpace_worker.errors import EnvError
from outpace_worker.spec import FLOAT32_MAX, Field

_BYTE_TOLERANCE = 1e-3  # Float arithmetic may leave a pixel just outside 0 to 255.

log = logging.getLogger("outpace")


class ImageWriter:
    """Makes the functions that write one image field. They warn at most once between them."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._low, self._high = with_tolerance(field.low[0], field.high[0])
        self._has_warned = False
        if field.stored_dtype == "uint8":
            # If the space's `high` is 1 or less, there is no brighter frame to wait for.
            patience = PATIENCE if field.high[0] > 1 else 0
            fix = "Declare a float32 Box, not one of bytes."
            self._rounding = RoundingCheck(field.name(), fix, patience)
        else:
            self._rounding = RoundingCheck(field.name())

    def to_image(self, target: np.ndarray[Any, Any]) -> Callable[[Any], None]:
        field = self._field
        any_byte_fits = self._low <= 0 and self._high >= 255

        def write(value: Any) -> None:
            image = as_array(value, field)
            if image.shape not in (field.shape, field.screen or None):
                raise wrong_shape(field, image.shape, field.shape)
            if not (any_byte_fits and image.dtype == np.uint8):
                with np.errstate(all="ignore"):  # The env may have set NumPy to raise.
                    image = self._check_and_convert(image)
            if image.shape != field.shape:
                image = from_screen(image, field)
            copy_image(target, to_stored(image.astype(target.dtype, copy=False), field))

        return write

    def to_batch(self, targets: np.ndarray[Any, Any]) -> Callable[[Any], None]:
        field, writes = self._field, [self.to_image(target) for target in targets]

        def write(batch: Any) -> None:
            if not isinstance(batch, (list, tuple)):
                batch = as_array(batch, field)
            if not getattr(batch, "ndim", 1) or len(batch) != len(writes):
                raise wrong_shape(field, np.shape(batch), (len(writes), *field.shape))
            for instance, (write_one, image) in enumerate(zip(writes, batch)):
                try:
                    write_one(image)
                except EnvError as error:
                    error.instance = instance
                    raise

        return write

    def _check_and_convert(self, image: Any) -> Any:
        """Return the image in its stored dtype."""
        field, low, high = self._field, float(image.min()), float(image.max())
        to_bytes = field.stored_dtype == "uint8"
        self._check_pixel(low, to_bytes)
        self._check_pixel(high, to_bytes)
        if np.can_cast(image.dtype, field.stored_dtype) or (to_bytes and image.dtype.kind != "f"):
            return image.astype(field.stored_dtype, copy=False)
        # Rounding fractions from 0 to 1 would give a black image, so they are scaled first.
        is_fractions = to_bytes and low >= 0 and high <= 1 < field.high[0] and np.any(image % 1)
        if is_fractions:
            self._warn(
                f"{field.name()} is declared as bytes but holds fractions from 0 to 1, which are "
                "read as 0 to 255. Declare a float32 Box from 0 to 1."
            )
        stored = (image * 255 if is_fractions else image).astype(np.float32)
        if to_bytes:
            stored = np.rint(stored).astype(np.uint8)
        scale = 255 if is_fractions or low == high == 0 else 1  # A black image fits either scale.
        self._rounding.see(_by_channel(image, field), _by_channel(stored, field), scale)
        return stored

    def _check_pixel(self, value: float, to_bytes: bool) -> None:
        field = self._field
        if not abs(value) <= FLOAT32_MAX:
            raise EnvError(not_finite("a pixel of " + field.name(), value))
        if to_bytes and not -_BYTE_TOLERANCE <= value <= 255 + _BYTE_TOLERANCE:
            raise EnvError(
                f"a pixel of {field.name()} is {value:g}, but the image is declared as "
                f"{field.dtype}, and a byte holds only 0 to 255. Declare a float32 Box with "
                "the image's true bounds, or bring it into that range."
            )
        if not self._low <= value <= self._high:
            name = "A pixel of " + field.name()
            self._warn(out_of_bounds(name, value, field.low[0], field.high[0]))

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(message, extra={"topic": self._field.name()})


def _by_channel(image: np.ndarray[Any, Any], field: Field) -> np.ndarray[Any, Any]:
    channels = np.moveaxis(image, field.axes.index("C"), 0) if "C" in field.axes else image[None]
    return np.ascontiguousarray(channels).reshape(len(channels), -1)
