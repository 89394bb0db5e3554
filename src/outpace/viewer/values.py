"""Estimate the value of each captured frame, with a separate copy of the policy."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from outpace.algorithms.factory import greedy_policy
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace.viewer.mailbox import FrameValues
from outpace.viewer.policy_frames import PolicyFrames
from outpace_worker.capture.queue import Frame, FrameBatch


@dataclass
class _ClipState:
    """What the network needs from a clip's earlier frames."""

    clip_id: int
    last_frames: list[Frame] = field(default_factory=list)  # Enough for a frame stack.
    rnn_state: Array | None = None
    first_step: int = 0  # The first step of the current episode that the clip has.


class ValueEstimator:
    def __init__(self, network: NetworkSpec, snapshot: Snapshot) -> None:
        self._frames = PolicyFrames(network.spec)
        self._estimators = {
            name: _PolicyValues(own, snapshot.policies.get(name, snapshot))
            for name, own in (network.policies or {"": network}).items()
        }

    def load(self, snapshot: Snapshot) -> None:
        for name, estimator in self._estimators.items():
            estimator.load(snapshot.policies.get(name, snapshot))

    def estimate(self, batch: FrameBatch) -> FrameValues:
        estimator = self._estimators[self._frames.policy_of(batch.trajectory)]
        return estimator.estimate(self._frames.of(batch))


class _PolicyValues:
    def __init__(self, network: NetworkSpec, snapshot: Snapshot) -> None:
        self._network, self._snapshot = network, snapshot
        self._policy = greedy_policy(network, snapshot, trajectories=1)
        self._states: dict[int, _ClipState] = {}  # By trajectory.

    def load(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._policy.load(snapshot.greedy())

    def estimate(self, batch: FrameBatch) -> FrameValues:
        """Return values in the env's reward units. Each trajectory's batches must come in order.

        A clip that starts in mid-episode has no values until its frames fill a frame stack, and
        its RNN state is approximate until the next episode.
        """
        state = self._states.get(batch.trajectory)
        if state is None or state.clip_id != batch.clip_id:
            state = self._states[batch.trajectory] = _ClipState(batch.clip_id)
        with_action = [frame for frame in batch.frames if frame.action is not None]
        outputs = iter(self._run_network(state, with_action) if with_action else [])
        stack = self._network.spec.frame_stack
        result = FrameValues([], [])
        for frame in batch.frames:
            value, first_step = next(outputs) if frame.action is not None else (None, 0)
            has_full_stack = first_step == 0 or frame.step - first_step >= stack - 1
            result.values.append(value if has_full_stack else None)
            result.are_exact.append(first_step == 0 or not self._network.rnn_size)
        return result

    def _run_network(self, state: _ClipState, new: list[Frame]) -> list[tuple[float, int]]:
        """Return each new frame's value, and the clip's `first_step` at that frame."""
        spec, frames, start = self._network.spec, state.last_frames + new, len(state.last_frames)
        rollout = Rollout(spec, len(frames), self._network.rnn_size)
        rollout.size, first_steps = len(frames), []
        for part, column in enumerate(rollout.observations.arrays):
            np.stack([frame.obs[part] for frame in frames], out=column)
        for row, frame in enumerate(frames):
            follows = row > 0 and frame.step == frames[row - 1].step + 1
            rollout.table["previous"][row] = row - 1 if follows else row
            if row >= start:
                if not follows:
                    state.first_step = frame.step
                first_steps.append(state.first_step)
        if self._network.rnn_size:
            if state.rnn_state is not None:
                rollout.rnn_state[start - 1] = state.rnn_state
            for row in range(start, len(frames)):
                self._policy.act(rollout, row, row + 1)
            state.rnn_state = rollout.rnn_state[-1]
        state.last_frames = frames[-spec.frame_stack :]
        values = self._policy.values(rollout, start, len(frames))
        values = self._snapshot.normalizer.unscale_values(values)
        return list(zip(values.tolist(), first_steps, strict=True))
