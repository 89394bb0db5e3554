"""In a run with several policies, cut an agent's frames down to its own policy's columns."""

from __future__ import annotations

from outpace_worker.capture.queue import Frame, FrameBatch
from outpace_worker.envs.policies import columns_by_slot
from outpace_worker.spec import Spec


class PolicyFrames:
    def __init__(self, spec: Spec) -> None:
        self._columns = columns_by_slot(spec)
        self._has_several = bool(spec.policies)
        self.specs = {columns.name: columns.spec for columns in self._columns}

    def policy_of(self, trajectory: int) -> str:
        return self._columns[trajectory % len(self._columns)].name

    def of(self, batch: FrameBatch) -> FrameBatch:
        if not self._has_several:
            return batch
        own = self._columns[batch.trajectory % len(self._columns)]

        def cut(frame: Frame) -> Frame:
            vector, invalid_actions, *images = frame.obs
            obs = [vector[own.vector], invalid_actions[own.choices], *images[own.images]]
            action = frame.action and [frame.action[column] for column in own.actions]
            return frame._replace(obs=obs, action=action)

        return batch._replace(frames=list(map(cut, batch.frames)))
