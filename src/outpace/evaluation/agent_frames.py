"""The recent observations of the episodes that a loaded policy follows, as rows of a rollout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from outpace.collect.validation import Bounds
from outpace.data.rollout import Rollout
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace_worker.envs.actions import idle_action, nearest_zero
from outpace_worker.envs.masks import KEY, MaskReader
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.errors import EnvError, UsageError


class AgentFrames:
    """A ring of slots, each with a row for every episode.

    One slot is spare, so that an observation can be looked at without disturbing the others.
    """

    def __init__(self, network: NetworkSpec, batch: int | None, reads_masks: bool) -> None:
        """With `batch=None` there is one episode, and observations have no batch axis."""
        spec, self.size = network.spec, batch or 1
        self._spec, self._is_batch, self._reads_masks = spec, batch is not None, reads_masks
        self._slots = [
            range(k * self.size, (k + 1) * self.size) for k in range(spec.frame_stack + 1)
        ]
        self.rollout = Rollout(spec, self._slots[-1].stop, network.rnn_size)
        self.rollout.table["trajectory"] = np.arange(len(self.rollout.table)) % self.size
        self._bounds = Bounds(spec)
        self._masks = MaskReader(replace(spec, action_delay=0, action_repeat=1))
        writer, observations = ObservationWriter(spec), self.rollout.observations
        self._writes = {
            (rows, is_for_actor): (
                writer.to_all_rows(observations.part(slice(rows.start, rows.stop)), is_for_actor)
                if self._is_batch
                else writer.to_row(observations, rows.start, is_for_actor)
            )
            for rows in self._slots
            for is_for_actor in (False, True)
        }
        sensed = [not field.is_critic_only for field in spec.env_vectors]
        sizes = [field.size for field in spec.env_vectors]
        self._sensed = np.flatnonzero(np.repeat(np.array(sensed, bool), sizes))
        self._blank = nearest_zero(spec.vectors)  # For the parts that only the critic sees.
        self._last = 0  # The slot that was last acted on.
        self._is_new = np.ones(self.size, bool)
        self._pending = np.tile(idle_action(spec), (self.size, 1))

    def reset(self, episodes: Any = slice(None)) -> None:
        self._is_new[episodes], self._pending[episodes] = True, idle_action(self._spec)

    def add(self, observation: Any, masks: Any) -> range:
        """Write an observation to act on, and return its rows."""
        rows = self._write(observation, masks, is_for_actor=True)
        self._last, self._is_new[:] = rows.start // self.size, False
        return rows

    def look_at(self, observation: Any, mask: Any, is_for_actor: bool) -> range:
        """Write one observation, with no effect on later actions, and return its row."""
        rows, last = self._write(observation, mask, is_for_actor), self._slots[self._last]
        observations = self.rollout.observations
        images = zip(self._spec.images, observations.images, strict=True)
        arrays = [observations.vector[:, self._sensed]]
        arrays += [frames for field, frames in images if not field.is_critic_only]
        if self._is_new[0] or not all(np.array_equal(a[rows[0]], a[last[0]]) for a in arrays):
            return rows
        observations.invalid_actions[last[0]] = observations.invalid_actions[rows[0]]
        self._writes[last, is_for_actor](observation)  # With what only the critic sees.
        return last  # `act` has just stacked this same observation.

    def delayed(self, actions: Array) -> Array:
        """With `action_delay`, the actions that the previous call was given."""
        if self._spec.action_delay:
            actions, self._pending = self._pending, actions.copy()
        return actions

    def _write(self, observation: Any, masks: Any, is_for_actor: bool) -> range:
        rows, observations = (
            self._slots[(self._last + 1) % len(self._slots)],
            self.rollout.observations,
        )
        vectors = observations.vector[rows.start : rows.stop]
        vectors[:] = self._blank
        if self._spec.action_delay:
            vectors[:, -self._pending.shape[1] :] = self._pending
        try:
            self._writes[rows, is_for_actor](observation)
            self._bounds.check_rows(vectors)
            masks = observation[KEY] if masks is None and self._reads_masks else masks
            for index, row in enumerate(rows):
                self._masks.write(observations, row, self._mask_of(masks, index))
        except EnvError as error:
            raise UsageError(error.problem) from None
        previous = np.where(self._is_new, rows, self._slots[self._last])
        self.rollout.table["previous"][rows.start : rows.stop] = previous
        return rows

    def _mask_of(self, masks: Any, index: int) -> Any:
        if masks is None or not self._is_batch:
            return masks
        if isinstance(masks, Mapping):
            return {key: self._mask_of(part, index) for key, part in masks.items()}
        if not hasattr(masks, "__len__") or len(masks) != self.size:
            raise UsageError(f"masks needs a row for each of the {self.size} observations.")
        return masks[index]
