"""A trained policy, loaded from a run, that takes raw observations and gives the env's actions."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from outpace.algorithms.factory import greedy_policy
from outpace.collect.validation import Bounds
from outpace.config import values
from outpace.data.rollout import Rollout
from outpace.evaluation.saved import SavedPolicies
from outpace.utils.format import actions
from outpace_worker.envs.actions import each_decoder, idle_action, nearest_zero
from outpace_worker.envs.masks import KEY, MaskReader, is_observed
from outpace_worker.envs.observations import ObservationWriter, Write
from outpace_worker.errors import EnvError, UsageError


class Agent:
    """What `outpace.load` returns. It follows one episode at a time, on the CPU."""

    def __init__(self, whole: SavedPolicies, name: str | None, sample: bool | None) -> None:
        self._whole, self._name, own = whole, name, whole.only(name)
        network, snapshot, settings = own.network, own.snapshot, own.settings
        self.sample = own.sample  # Whether `act` samples, if the call does not say.
        self.sample = self._samples(sample)
        self._is_sampling = False
        spec, self._has_met_masks = network.spec, own.progress.has_met_masks
        self._network, self._snapshot, self._settings = network, snapshot, settings
        self._policy = greedy_policy(network, snapshot, trajectories=1)
        self._bounds = Bounds(spec)
        self._decode = each_decoder(spec)
        # A ring of frames. One row is spare, so that `value` can look without disturbing them.
        self._frames = Rollout(spec, spec.frame_stack + 1, network.rnn_size)
        self._masks = MaskReader(replace(spec, action_delay=0, action_repeat=1))
        self._reads_masks = settings.action_masks and is_observed(spec)
        writer = ObservationWriter(spec)
        rows = range(spec.frame_stack + 1)
        self._write = [writer.to_row(self._frames.observations, row) for row in rows]
        self._write_for_actor = [
            writer.to_row(self._frames.observations, row, is_for_actor=True) for row in rows
        ]
        sensed = [not field.is_critic_only for field in spec.env_vectors]
        sizes = [field.size for field in spec.env_vectors]
        self._sensed = np.flatnonzero(np.repeat(np.array(sensed, bool), sizes))
        # What stands in the vector for the parts that only the critic sees.
        self._blank = nearest_zero(spec.vectors)
        self.reset()

    def __repr__(self) -> str:
        return f"<{self._settings.algo} policy that takes {actions(self.sample)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same policy, with an episode of its own."""
        return Agent, (self._whole, self._name, self.sample)

    def reset(self) -> None:
        """Begin a new episode: clear the GRU's state, the stacked frames and any pending action."""
        self._last: int | None = None
        self._pending = idle_action(self._network.spec)[None]

    def act(self, observation: Any, *, mask: Any = None, sample: bool | None = None) -> Any:
        """Choose an action. `mask` is true for each allowed choice, one branch after another.

        With `action_delay=1` it returns the action that the previous call chose.
        """
        self._require_mask(mask)
        if (sample := self._samples(sample)) != self._is_sampling:
            self._policy.load(self._snapshot.for_evaluation(sample))
            self._is_sampling = sample
        self._last = row = self._write_observation(self._write_for_actor, observation, mask)
        action = self._policy.act(self._frames, row, row + 1)
        if self._network.spec.action_delay:
            action, self._pending = self._pending, action.copy()
        return self._decode(action)[0]

    def value(self, observation: Any, *, mask: Any = None) -> float:
        """The discounted return that the critic expects from here, in the env's reward units."""
        if self._network.head.value_needs_mask:
            self._require_mask(mask)
        row, last = self._write_observation(self._write, observation, mask), self._last
        observations = self._frames.observations
        images = zip(self._network.spec.images, observations.images, strict=True)
        arrays = [observations.vector[:, self._sensed]]
        arrays += [frames for field, frames in images if not field.is_critic_only]
        if last is not None and all(np.array_equal(array[row], array[last]) for array in arrays):
            observations.invalid_actions[last] = observations.invalid_actions[row]
            self._write[last](observation)  # With what only the critic sees.
            row = last  # `act` has just stacked this same observation.
        values = self._policy.values(self._frames, row, row + 1)
        return float(self._snapshot.normalizer.unscale_values(values)[0])

    def _samples(self, sample: bool | None) -> bool:
        return bool(
            self.sample if sample is None else values.checked("sample", values.flag, sample)
        )

    def _require_mask(self, mask: Any) -> None:
        if mask is None and self._has_met_masks and not self._reads_masks:
            raise UsageError(
                "This policy was trained with action masks, and without one it would choose "
                "forbidden actions. Pass mask=, which is true for each choice that is allowed."
            )

    def _write_observation(self, writes: list[Write], observation: Any, mask: Any) -> int:
        row = 0 if self._last is None else (self._last + 1) % len(writes)
        self._frames.observations.vector[row] = self._blank
        if self._network.spec.action_delay:
            self._frames.observations.vector[row, -self._pending.size :] = self._pending[0]
        try:
            writes[row](observation)
            self._bounds.check(self._frames.observations.vector[row])
            mask = observation[KEY] if mask is None and self._reads_masks else mask
            self._masks.write(self._frames.observations, row, mask)
        except EnvError as error:
            raise UsageError(error.problem) from None
        self._frames.table["previous"][row] = row if self._last is None else self._last
        return row


def load(
    run: str | os.PathLike[str],
    *,
    checkpoint: str | int = "latest",
    policy: str | None = None,
    encoder: Any = None,
    sample: bool | None = None,
) -> Agent:
    """The policy of a run, at its "latest" or "best" checkpoint or at a step.

    `policy` names one, if the run has several.

    It unpickles nothing and runs no code from the folder. If the run has its own encoder, the class
    comes from `encoder`, or else from where the config says. Unless you pass `sample`, the policy
    samples or acts greedily as the run's checkpoint recommends.
    """
    return Agent(SavedPolicies.read(run, checkpoint, encoder), policy, sample)
