"""Check observations against their space: an error if a value would be lost, else one warning."""

from __future__ import annotations

import logging

import numpy as np

from outpace.utils.jit import Array
from outpace_worker.envs.observation_checks import not_finite, out_of_bounds, with_tolerance
from outpace_worker.errors import EnvError
from outpace_worker.spec import CATEGORY, FLOAT32_MAX, Field, Spec, spans

log = logging.getLogger("outpace")


class Bounds:
    """`limits` has four rows over the observation vector, for a kernel to test.

    They are the low and the high, whether the element is a category, and a category's one extra
    value, or NaN. A value out of range is one-hot encoded as all zeros, so one such value, like
    a -1 for "none", can be told from the others, and two cannot.
    """

    def __init__(self, spec: Spec) -> None:
        self._fields = list(zip(spec.vectors, spans(spec.vectors), strict=True))
        low = [value for field in spec.vectors for value in field.low]
        high = [value for field in spec.vectors for value in field.high]
        self._is_category = np.array(
            [f.kind == CATEGORY for f in spec.vectors for _ in f.low], bool
        )
        self._has_categories = self._is_category.any()
        self.limits = np.stack(
            [*with_tolerance(low, high), self._is_category, np.full(len(low), np.nan)]
        )

    def can_encode(self, vector: Array) -> bool:
        is_unknown = self._is_category & ~self._fits(vector)
        return bool((np.abs(vector) <= FLOAT32_MAX).all() and not is_unknown.any())

    def check(self, vector: Array, instance: int | None = None) -> None:
        fits = self._fits(vector)
        if fits.all():
            return
        for field, span in self._fields:
            values, (low, high, _, extra) = vector[span], self.limits[:, span]
            for i in np.flatnonzero(~(np.abs(values) <= FLOAT32_MAX))[:1]:
                raise EnvError(not_finite(field.element_name(i), values[i]), instance)
            outside = np.flatnonzero(~fits[span])
            if not len(outside):
                continue
            if field.kind == CATEGORY:
                for i in outside[~np.isnan(extra[outside])][:1]:
                    raise EnvError(_indistinct(field, i, extra[i], values[i]), instance)
                is_first_time = np.isnan(extra).all()
                extra[outside] = values[outside]
            else:
                is_first_time, low[:], high[:] = True, -FLOAT32_MAX, FLOAT32_MAX
            for i in outside[:1] if is_first_time else ():
                message = out_of_bounds(
                    field.element_name(i), values[i], field.low[i], field.high[i]
                )
                log.warning(message, extra={"topic": field.name()})

    def check_rows(self, vectors: Array) -> None:
        if not (fits := self._fits(vectors)).all():
            for vector in vectors[~fits.all(axis=1)]:
                self.check(vector)

    def _fits(self, vector: Array) -> Array:
        low, high, _, extra = self.limits
        fits: Array = (low <= vector) & (vector <= high)
        if self._has_categories:
            fits = (fits & ~(self._is_category & (vector != np.floor(vector)))) | (vector == extra)
        return fits


def _indistinct(field: Field, index: int, earlier: float, value: float) -> str:
    return (
        f"{field.element_name(index)} is {value:g}, and was {earlier:g} before, but its space has "
        f"only the whole numbers from {field.low[index]:g} to {field.high[index]:g}, so the policy "
        "could not tell the two apart. Correct the space's size or start, or declare a Box."
    )
