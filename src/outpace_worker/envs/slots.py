"""The arrays that envs write into: one slot for each stream."""

from __future__ import annotations

import copy
from typing import Any, Callable

import numpy as np

from outpace_worker.ipc.shared_memory import Allocate
from outpace_worker.spec import Spec

# What a stream reports. An ending comes with a final observation; READY means that there is an
# observation to act on, which after an ending is the first of the next episode.
READY, TERMINATED, TRUNCATED = 1, 2, 4
ENDED = TERMINATED | TRUNCATED
FRESH = 8  # The copy is a new one: whatever the old one had under way is over.
PARKED = 16  # After this ending the copy waits to be recycled.
NOT_LAST = 32  # An agent's life has ended, and its scene's episode ends only with a later one.
STATUS_BITS = 8


class Observations:
    """Rows of raw observations, laid out as the Spec says, with the choices that each forbids."""

    def __init__(self, spec: Spec, rows: int, allocate: Allocate = np.zeros) -> None:
        # Float64, so that a value far from zero keeps its detail until it is normalised.
        self.vector = allocate((rows, spec.vector_size), np.float64)
        self.invalid_actions = allocate((rows, sum(spec.branches)), np.bool_)
        self.images = [allocate((rows, *f.stored_shape), f.stored_dtype) for f in spec.images]

    @property
    def arrays(self) -> list[np.ndarray[Any, Any]]:
        return [self.vector, self.invalid_actions, *self.images]

    def part(self, rows: slice) -> Observations:
        part = copy.copy(self)
        part.vector, part.invalid_actions, *part.images = (array[rows] for array in self.arrays)
        return part


class Slots:
    """Each stream's latest report. Status and info are never shared: messages carry them."""

    def __init__(self, spec: Spec, trajectories: int, allocate: Allocate = np.zeros) -> None:
        self.current = Observations(spec, trajectories, allocate)
        self.final = Observations(spec, trajectories, allocate)
        self.reward = allocate((trajectories,), np.float64)
        self.status = np.zeros(trajectories, np.uint8)
        self.final_info: list[dict[str, Any]] = [{} for _ in range(trajectories)]

    def keep_as_final(self, trajectory: int) -> None:
        for final, current in zip(self.final.arrays, self.current.arrays):
            final[trajectory] = current[trajectory]

    def part(self, trajectories: range) -> Slots:
        part, rows = copy.copy(self), slice(trajectories.start, trajectories.stop)
        part.current, part.final = self.current.part(rows), self.final.part(rows)
        part.reward, part.status = self.reward[rows], self.status[rows]
        part.final_info = self.final_info[rows]
        return part


def shared_layout(spec: Spec, trajectories: int) -> Callable[[Allocate], tuple[Slots, Any]]:
    """What a trainer and its workers share: the slots, and a row of action for each."""
    return lambda allocate: (
        Slots(spec, trajectories, allocate),
        allocate((trajectories, spec.action_size), np.float64),
    )
