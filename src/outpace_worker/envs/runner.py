"""The interface for stepping env instances, whatever API they have.

Some words that this package uses throughout:

- A *trajectory* is the index of a row in `Slots`. A single-agent env instance has one trajectory,
  and a multi-agent instance has one for each agent slot.
- A *tick* is one call of the env's own `step`. A *step* is one decision of the policy, which lasts
  `action_repeat` ticks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from outpace_worker.capture.hook import CaptureHook, PendingFrame
from outpace_worker.envs.expert import STOP_ASKING, Expert
from outpace_worker.envs.masks import MaskReader
from outpace_worker.envs.slots import Slots
from outpace_worker.spec import Spec


class Runner(ABC):
    """Steps some env instances, and writes their results into `slots`."""

    resets_before_render = False  # Whether an env may reset before its last state can be rendered.
    accepts_repeated_ids = False  # Whether one call of `step` can step a trajectory several times.

    def __init__(self, spec: Spec, slots: Slots, masks: MaskReader | None) -> None:
        self.spec = spec
        self.slots = slots
        self.reset_seconds = 0.0
        self.episodes_ended = 0
        self.capture_hook: CaptureHook | None = None  # Set by the capture thread while it records.
        self.expert: Expert | None = None
        self._masks = masks

    @property
    def has_masks(self) -> bool:
        return bool(self._masks and self._masks.is_in_use)

    @abstractmethod
    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        """Reset every instance, and return the trajectories that have a new result."""

    @abstractmethod
    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Apply one action row to each of `ids`. Return the trajectories that have a new result."""

    @abstractmethod
    def _call_instances(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]: ...

    @abstractmethod
    def age(self, trajectory: int) -> int:
        """Return the number of steps so far in the trajectory's current episode."""

    @abstractmethod
    def info_of(self, trajectory: int) -> Any:
        """Return the `info` of the trajectory's latest step."""

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every instance."""
        if name != STOP_ASKING:
            return self._call_instances(name, args, kwargs)
        self.expert, self.slots.expert_action[:] = None, np.nan
        return [None] * (len(self.slots.status) // self.spec.agents)

    def begin(self, instance: int, seed: int | None) -> None:
        """Reset one instance."""
        raise NotImplementedError("A vector env resets its own instances.")

    def is_ahead(self, trajectory: int) -> bool:
        """Return whether the env has already taken a step that has not been reported."""
        return False

    def capture_ahead(self, trajectory: int) -> PendingFrame | None:
        """Return the frame that was captured before that unreported step."""
        return None
