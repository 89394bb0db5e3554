"""The arrays that envs write their results into, with one row for each trajectory."""

from __future__ import annotations

import copy
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.policies import PolicyColumns
from outpace_worker.ipc.shared_memory import Allocate
from outpace_worker.spec import Spec

# The bits of a trajectory's status. TERMINATED and TRUNCATED come with a final observation. READY
# means that there is an observation to act on. If the episode has just ended, that observation is
# the first of the next episode.
READY, TERMINATED, TRUNCATED = 1, 2, 4
ENDED = TERMINATED | TRUNCATED
STEP_DROPPED = 8  # The env was restarted or reset, so the step in progress is dropped.
PARKED = 16  # The episode has ended, and the env instance waits to be recycled.
ENV_CONTINUES = 32  # This agent's episode has ended, but the env's ends with a later agent's.
STATUS_BITS = 8


class Observations:
    """Rows of raw observations in the Spec's layout, each with its invalid actions."""

    def __init__(self, spec: Spec, rows: int, allocate: Allocate = np.zeros) -> None:
        # Float64 keeps the precision of a large value until it is normalised.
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

    def of_policy(self, columns: PolicyColumns) -> Observations:
        part = copy.copy(self)
        part.vector, part.images = self.vector[:, columns.env_vector], self.images[columns.images]
        part.invalid_actions = self.invalid_actions[:, columns.choices]
        return part


class Slots:
    """Each trajectory's latest result.

    The observations and rewards can be in shared memory. Messages carry `status` and `final_info`.
    """

    def __init__(self, spec: Spec, trajectories: int, allocate: Allocate = np.zeros) -> None:
        self.current = Observations(spec, trajectories, allocate)
        self.final = Observations(spec, trajectories, allocate)
        self.reward = allocate((trajectories,), np.float64)
        # For the current observation, in the env's units. It is NaN if the expert was not asked.
        self.expert_action = allocate(
            (trajectories, spec.has_expert * spec.action_size), np.float64
        )
        self.status = np.zeros(trajectories, np.uint8)
        self.final_info: list[dict[str, Any]] = [{} for _ in range(trajectories)]

    def keep_as_final(self, trajectory: int) -> None:
        for final, current in zip(self.final.arrays, self.current.arrays):
            final[trajectory] = current[trajectory]

    def part(self, trajectories: range) -> Slots:
        part, rows = copy.copy(self), slice(trajectories.start, trajectories.stop)
        part.current, part.final = self.current.part(rows), self.final.part(rows)
        part.reward, part.status = self.reward[rows], self.status[rows]
        part.expert_action, part.final_info = self.expert_action[rows], self.final_info[rows]
        return part

    def of_policy(self, columns: PolicyColumns) -> Slots:
        """A view with only what the env observes for this policy."""
        part = copy.copy(self)
        part.current, part.final = self.current.of_policy(columns), self.final.of_policy(columns)
        return part


def shared_layout(spec: Spec, trajectories: int) -> Callable[[Allocate], tuple[Slots, Any]]:
    """Return a function that allocates the shared memory: the slots, and an action row for each."""
    return lambda allocate: (
        Slots(spec, trajectories, allocate),
        allocate((trajectories, spec.action_size), np.float64),
    )
