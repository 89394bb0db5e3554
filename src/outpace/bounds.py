"""Explain a value that is not where its space says: an error if not finite, else one warning."""

from __future__ import annotations

import logging

import numpy as np

from outpace.jit import Array
from outpace_worker.errors import EnvError
from outpace_worker.observations import not_finite, out_of_bounds, with_slack
from outpace_worker.spec import Spec, spans

log = logging.getLogger("outpace")


class Bounds:
    """`limits` holds a low and a high row for the observation vector, for a kernel to test."""

    def __init__(self, spec: Spec) -> None:
        self._fields = list(zip(spec.vectors, spans(spec.vectors), strict=True))
        low = [value for field in spec.vectors for value in field.low]
        high = [value for field in spec.vectors for value in field.high]
        self.limits = np.stack(with_slack(low, high))

    def check(self, vector: Array, copy: int | None = None) -> None:
        if ((self.limits[0] <= vector) & (vector <= self.limits[1])).all():
            return
        least, most = with_slack(-np.inf, np.inf)
        for field, span in self._fields:
            values, (low, high) = vector[span], self.limits[:, span]
            for i in np.flatnonzero(~((least <= values) & (values <= most)))[:1]:
                raise EnvError(not_finite(field.element_name(i), values[i]), copy)
            for i in np.flatnonzero((values < low) | (values > high))[:1]:
                name = field.element_name(i)
                message = out_of_bounds(name, values[i], field.low[i], field.high[i])
                log.warning(message, extra={"topic": field.name()})
                low[:], high[:] = least, most
