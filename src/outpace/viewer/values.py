"""Say what a policy expects from each captured frame, apart from the one that trains."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from outpace.algorithms.factory import greedy_policy
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace.viewer.mailbox import Values
from outpace_worker.capture.queue import Frame, FrameBatch


@dataclass
class _Past:
    """Of a stream: as much of an unbroken run of steps as its next frames need."""

    take: int
    frames: list[Frame] = field(default_factory=list)
    memory: Array | None = None
    first_step: int = 0


class ValueEstimator:
    def __init__(self, network: NetworkSpec, snapshot: Snapshot) -> None:
        self._network, self._snapshot = network, snapshot
        self._policy = greedy_policy(network, snapshot, trajectories=1)
        self._pasts: dict[int, _Past] = {}

    def load(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._policy.load(snapshot.greedy())

    def estimate(self, frame_batch: FrameBatch) -> Values:
        """In the env's reward units. Give it each stream's reels in order.

        A take that began in mid-episode has none until its frames fill a stack, and its memory
        is only a guess until the next episode.
        """
        past = self._pasts.get(frame_batch.trajectory)
        if past is None or past.take != frame_batch.take:
            past = self._pasts[frame_batch.trajectory] = _Past(frame_batch.take)
        acted = [frame for frame in frame_batch.frames if frame.action is not None]
        raw, first_steps = self._through_the_network(past, acted) if acted else ([], [])
        mean, std = self._snapshot.normalizer.return_scale
        found, stack = zip(raw, first_steps, strict=True), self._network.spec.frame_stack
        values = Values([], [])
        for frame in frame_batch.frames:
            value, first = next(found) if frame.action is not None else (None, 0)
            is_stacked = first == 0 or frame.step - first >= stack - 1
            values.values.append(
                float(mean + std * value) if value is not None and is_stacked else None
            )
            values.are_exact.append(first == 0 or not self._network.memory)
        return values

    def _through_the_network(self, past: _Past, new: list[Frame]) -> tuple[list[float], list[int]]:
        """Each frame's value, and the step at which its unbroken run began."""
        spec, frames, start = self._network.spec, past.frames + new, len(past.frames)
        rollout = Rollout(spec, len(frames), self._network.memory)
        rollout.size, first_steps = len(frames), []
        for place, column in enumerate(rollout.observations.arrays):
            np.stack([frame.observation[place] for frame in frames], out=column)
        for row, frame in enumerate(frames):
            follows = row > 0 and frame.step == frames[row - 1].step + 1
            rollout.table["previous"][row] = row - follows
            if row >= start:
                past.first_step = past.first_step if follows else frame.step
                first_steps.append(past.first_step)
        if self._network.memory:
            if past.memory is not None:
                rollout.memory[start - 1] = past.memory
            for row in range(start, len(frames)):
                self._policy.act(rollout, row, row + 1)
            past.memory = rollout.memory[-1]
        past.frames = frames[-spec.frame_stack :]
        return self._policy.values(rollout, start, len(frames)).tolist(), first_steps
