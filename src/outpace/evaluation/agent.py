"""A trained policy, loaded from a run, that takes raw observations and gives the env's actions."""

from __future__ import annotations

import os
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from outpace.algorithms.factory import greedy_policy
from outpace.config import values
from outpace.evaluation.agent_frames import AgentFrames
from outpace.evaluation.saved import SavedPolicies
from outpace.utils.format import actions
from outpace.utils.jit import Array
from outpace_worker.envs.actions import batch_decoder, each_decoder
from outpace_worker.envs.masks import is_observed
from outpace_worker.errors import UsageError


class Agent:
    """What `outpace.load` returns. It follows one episode, or one batch of them, on the CPU."""

    def __init__(self, whole: SavedPolicies, name: str | None, sample: bool | None) -> None:
        self._whole, self._name, own = whole, name, whole.only(name)
        network, snapshot, settings = own.network, own.snapshot, own.settings
        self.sample = own.sample  # Whether `act` samples, if the call does not say.
        self.sample = self._samples(sample)
        self._is_sampling = False
        spec, self._has_met_masks = network.spec, own.progress.has_met_masks
        self._network, self._snapshot, self._settings = network, snapshot, settings
        self._policy, self._trajectories = greedy_policy(network, snapshot, trajectories=1), 1
        self._decode, self._decode_batch = each_decoder(spec), batch_decoder(spec)
        self._reads_masks = settings.action_masks and is_observed(spec)
        self._frames = AgentFrames(network, None, self._reads_masks)
        self._batch: AgentFrames | None = None

    def __repr__(self) -> str:
        return f"<{self._settings.algo} policy that takes {actions(self.sample)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same policy, with an episode of its own."""
        return Agent, (self._whole, self._name, self.sample)

    def reset(self, done: Any = None) -> None:
        """Begin a new episode: clear the GRU's state, the stacked frames and any pending action.

        `done` has a flag for each row of `act_batch`, and only those episodes begin again.
        """
        if done is None:
            self._frames.reset()
            self._batch = None
        elif self._batch:
            if np.shape(done) != (self._batch.size,):
                raise UsageError(f"done needs a flag for each of the {self._batch.size} rows.")
            self._batch.reset(np.asarray(done, bool))

    def act(self, observation: Any, *, mask: Any = None, sample: bool | None = None) -> Any:
        """Choose an action. `mask` is true for each allowed choice, one branch after another.

        With `action_delay=1` it returns the action that the previous call chose.
        """
        self._require_mask(mask, "mask=")
        return self._decode(self._act(self._frames, observation, mask, sample))[0]

    def act_batch(self, observations: Any, masks: Any = None, *, sample: bool | None = None) -> Any:
        """As `act`, with a leading batch axis on each part, as a Gymnasium vector env has it.

        Each row continues an episode of its own.
        """
        self._require_mask(masks, "masks=")
        frames = self._frames_for(self._batch_size(observations))
        return self._decode_batch(self._act(frames, observations, masks, sample))

    def value(self, observation: Any, *, mask: Any = None) -> float:
        """The discounted return that the critic expects from here, in the env's reward units."""
        if self._network.head.value_needs_mask:
            self._require_mask(mask, "mask=")
        rows = self._frames.look_at(observation, mask, is_for_actor=False)
        values = self._policy.values(self._frames.rollout, rows.start, rows.stop)
        return float(self._snapshot.normalizer.unscale_values(values)[0])

    def probabilities(self, observation: Any, *, mask: Any = None) -> Array:
        """The chance of each discrete choice when `act` samples, one branch after another."""
        import torch

        branches, frames = self._network.spec.branches, self._frames.rollout
        if not branches:
            raise UsageError("This policy has no discrete actions. Use act(sample=True) to draw.")
        self._require_mask(mask, "mask=")
        rows = self._frames.look_at(observation, mask, is_for_actor=True)
        outputs = torch.from_numpy(self._policy.outputs(frames, rows.start, rows.stop))
        allowed = torch.from_numpy(~frames.invalid_actions[rows.start : rows.stop])
        logits = self._network.head.export(None, outputs, allowed, False)[1]
        parts = logits.double().masked_fill(~allowed, -torch.inf)[0].split(branches)
        return np.concatenate([part.softmax(0).numpy() for part in parts])

    def _act(self, frames: AgentFrames, observation: Any, mask: Any, sample: bool | None) -> Array:
        if (sample := self._samples(sample)) != self._is_sampling:
            self._policy.load(self._snapshot.for_evaluation(sample))
            self._is_sampling = sample
        rows = frames.add(observation, mask)
        return frames.delayed(self._policy.act(frames.rollout, rows.start, rows.stop))

    def _batch_size(self, observations: Any) -> int:
        spec = self._network.spec
        field = next(each for each in spec.env_vectors + spec.images if not each.is_critic_only)
        try:
            shape = np.shape(reduce(getitem, field.path, observations))
        except (LookupError, TypeError, ValueError):
            shape = ()
        if len(shape) != 1 + len(field.shape) or not shape[0]:
            raise UsageError(
                f"act_batch needs {field.name()} as one array of shape "
                f"({', '.join(map(str, ('rows', *field.shape)))}). For one observation, use act."
            )
        return int(shape[0])

    def _frames_for(self, size: int) -> AgentFrames:
        network, spec = self._network, self._network.spec
        if self._batch and self._batch.size == size:
            return self._batch
        if self._batch and (network.rnn_size or spec.frame_stack > 1 or spec.action_delay):
            raise UsageError(
                f"This policy remembers the episodes of the last batch, which had "
                f"{self._batch.size} rows and not {size}. Call reset() to begin new ones."
            )
        if size > self._trajectories:
            self._policy = greedy_policy(network, self._snapshot, size, seed=size)
            self._trajectories, self._is_sampling = size, False
        self._batch = AgentFrames(network, size, self._reads_masks)
        return self._batch

    def _samples(self, sample: bool | None) -> bool:
        return bool(
            self.sample if sample is None else values.checked("sample", values.flag, sample)
        )

    def _require_mask(self, mask: Any, parameter: str) -> None:
        if mask is None and self._has_met_masks and not self._reads_masks:
            raise UsageError(
                "This policy was trained with action masks, and without one it would choose "
                f"forbidden actions. Pass {parameter}, which is true for each allowed choice."
            )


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
