"""The arrays that envs write into: one slot for each stream."""

from __future__ import annotations

from typing import Any

import numpy as np

from .spec import Spec

# What a stream reports. An ending comes with a final observation; READY means that there is an
# observation to act on, which after an ending is the first of the next episode.
READY, TERMINATED, TRUNCATED = 1, 2, 4
ENDED = TERMINATED | TRUNCATED


class Observations:
    """Rows of raw observations, laid out as the Spec says."""

    def __init__(self, spec: Spec, rows: int) -> None:
        # Float64, so that a value far from zero keeps its detail until it is normalised.
        self.vector = np.zeros((rows, spec.vector_size), np.float64)
        self.images = [np.zeros((rows, *f.stored_shape), f.stored_dtype) for f in spec.images]

    @property
    def arrays(self) -> list[np.ndarray[Any, Any]]:
        return [self.vector, *self.images]


class Slots:
    """Each stream's latest report."""

    def __init__(self, spec: Spec, streams: int) -> None:
        self.current = Observations(spec, streams)
        self.final = Observations(spec, streams)
        self.reward = np.zeros(streams, np.float64)
        self.status = np.zeros(streams, np.uint8)
        self.final_info: list[dict[str, float]] = [{} for _ in range(streams)]
