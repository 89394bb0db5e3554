"""Step single envs one after another, each as one stream."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import numpy as np

from .actions import each_decoder
from .conventions import Copy, find_attribute, info_numbers
from .errors import blame
from .observations import ObservationWriter
from .seeds import copy_seed
from .slots import READY, TERMINATED, TRUNCATED, Slots
from .spec import Spec


class Copies:
    """Single envs behind the interface that `VectorCopies` shares."""

    def __init__(self, copies: list[Copy], spec: Spec) -> None:
        self.spec = spec
        self.slots = Slots(spec, len(copies))
        self.reset_seconds = 0.0
        self._copies = copies
        self._steps = [copy.step for copy in copies]
        self._decode = each_decoder(spec)
        writer = ObservationWriter(spec)
        self._write = [writer.to_row(self.slots.current, i) for i in range(len(copies))]
        self._write_final = [writer.to_row(self.slots.final, i) for i in range(len(copies))]
        # A memoryview takes one number in half the time that an array does.
        self._reward: Any = self.slots.reward.data
        self._status: Any = self.slots.status.data

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        """Start every copy afresh, and return the streams that have reported."""
        for stream in range(len(self._copies)):
            self._begin_episode(stream, copy_seed(seed, stream))
        self.slots.status[:] = READY
        return np.arange(len(self._copies), dtype=np.int64)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Apply one action row to each stream, and return the streams that have reported."""
        actions, steps, write = self._decode(rows), self._steps, self._write
        rewards, status = self._reward, self._status
        # Indexed, since iterating over an array ends in an exception that costs more than a step.
        for position, stream in enumerate(ids.tolist()):
            try:
                step = steps[stream](actions[position])
                observation, rewards[stream], terminated, truncated, info = step
                if terminated or truncated:
                    self._write_final[stream](observation)
                    self.slots.final_info[stream] = info_numbers(info) if info else {}
                    ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
                    status[stream] = READY | ending
                    self._begin_episode(stream, None)
                else:
                    write[stream](observation)
                    status[stream] = READY
            except Exception as error:
                blamed = blame(error, "step()", stream)
                raise blamed from blamed.__cause__
        return ids

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for stream, copy in enumerate(self._copies):
            found = find_attribute(copy.env, name)
            try:
                results.append(found(*args, **kwargs) if callable(found) else found)
            except Exception as error:
                raise blame(error, f"{name}()", stream) from error
        return results

    def _begin_episode(self, stream: int, seed: int | None) -> None:
        began = perf_counter()
        try:
            self._write[stream](self._copies[stream].reset(seed))
        except Exception as error:
            blamed = blame(error, "reset()", stream)
            raise blamed from blamed.__cause__
        self.reset_seconds += perf_counter() - began
