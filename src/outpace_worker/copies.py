"""Step single envs one after another, each as one stream."""

from __future__ import annotations

import math
from collections import deque
from functools import partial
from time import perf_counter
from typing import Any, Callable

import numpy as np

from .actions import each_decoder
from .arrays import copied
from .conventions import final_info, find_attribute, method_of
from .errors import blame, unreadable
from .filming.eye import Eye, Glimpse
from .masks import METHOD, MaskReader
from .observations import ObservationWriter
from .seeds import GlobalsOfItsOwn, copy_seed
from .slots import PARKED, READY, TERMINATED, TRUNCATED, Slots
from .spec import Spec


class Copies:
    """Single envs behind the interface that `VectorCopies` shares."""

    resets_unseen = False  # Whether an episode's last scene may be gone before it can be looked at.

    def __init__(
        self,
        copies: list[Any],
        spec: Spec,
        slots: Slots | None,
        first: int,
        show_life: Callable[[], None],
        masks: MaskReader | None,
    ) -> None:
        """Each is a `Copy`. `first` is the number of the first in the whole run, for its seeds."""
        self.spec = spec
        self.slots = slots or Slots(spec, len(copies) * spec.agents)
        self.reset_seconds = 0.0
        self.endings = 0
        self.autoreset = True  # Or else the caller calls `begin` after an ending.
        self.copies = copies
        self.eye: Eye | None = None  # Another thread sets it, while someone watches.
        self._infos: list[Any] = [None] * len(self.slots.status)
        self._first = first
        self._show_life = show_life
        self._own_globals: dict[int, GlobalsOfItsOwn] = {}
        self._steps: list[Any] = [copy.step for copy in copies]
        self._resets: list[Any] = [copy.reset for copy in copies]
        self._ahead: list[deque[Any]] = [deque() for _ in copies]
        self._ticks = list(self._steps)  # What really steps, whatever stands in `_steps`.
        self._episodes_left: list[float] = [math.inf] * len(copies)
        self._decode = each_decoder(spec)
        writer = ObservationWriter(spec)
        self._write = [writer.to_row(self.slots.current, i) for i in range(len(self.slots.status))]
        self._write_final = [writer.to_final(self.slots, i) for i in range(len(self.slots.status))]
        self._masks = masks
        self._mask_methods = [masks and method_of(copy.env, METHOD) for copy in copies]
        # A memoryview takes one number in half the time that an array does.
        self._reward: Any = self.slots.reward.data
        self._status: Any = self.slots.status.data

    @property
    def has_masks(self) -> bool:
        return bool(self._masks and self._masks.is_in_use)

    @property
    def are_all_parked(self) -> bool:
        return not any(self._episodes_left)

    def retire_after(self, episodes: int | None) -> None:
        """Park each copy once it has ended at most this many more episodes."""
        self._episodes_left = [min(left, episodes or math.inf) for left in self._episodes_left]

    def separate_global_generators(self) -> None:
        """Make each copy's draws the same as if it had the process to itself."""
        for stream in range(len(self.copies)) if len(self.copies) > 1 else ():
            own = self._own_globals[stream] = GlobalsOfItsOwn()
            for calls in (self._steps, self._ticks, self._resets):
                calls[stream] = partial(own.call, calls[stream])

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        """Start every copy afresh, and return the streams that have reported."""
        for stream in range(len(self.copies)):
            self.begin(stream, copy_seed(seed, self._first + stream))
            self._show_life()
        return np.arange(len(self.copies), dtype=np.int64)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Apply one action row to each stream, and return the streams that have reported."""
        actions, steps, write = self._decode(rows), self._steps, self._write
        rewards, status, masks, infos = self._reward, self._status, self._masks, self._infos
        eye = self.eye
        if eye:
            eye.before(ids, rows)
        # Indexed, since iterating over an array ends in an exception that costs more than a step.
        for position, stream in enumerate(ids.tolist()):
            try:
                step = steps[stream](actions[position])
            except Exception as error:
                blamed = blame(error, "step()", stream)
                raise blamed from blamed.__cause__
            try:
                observation, rewards[stream], terminated, truncated, info = step
                infos[stream] = info
                if terminated or truncated:
                    if self._write_final[stream](observation, terminated) and masks:
                        self._read_mask(stream, observation, info, terminated, truncated)
                    self.slots.final_info[stream] = final_info(info) if info else {}
                    ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
                    status[stream] = ending | self._after_ending(stream)
                else:
                    write[stream](observation)
                    if masks and (info or masks.is_in_use):
                        self._read_mask(stream, observation, info, False, False)
                    status[stream] = READY
            except Exception as error:
                problem = unreadable(error, "step()", stream)
                raise problem from problem.__cause__
        if eye:
            eye.after(ids)
        return ids

    def age(self, stream: int) -> int:
        """The steps that its env has taken in this episode."""
        return int(self.copies[stream].age)

    def info_of(self, stream: int) -> Any:
        return self._infos[stream]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for stream, copy in enumerate(self.copies):
            found = find_attribute(copy.env, name)
            if callable(found) and stream in self._own_globals:
                found = partial(self._own_globals[stream].call, found)
            try:
                results.append(found(*args, **kwargs) if callable(found) else found)
            except Exception as error:
                raise blame(error, f"{name}()", stream) from error
            self._show_life()
        return results

    def begin(self, stream: int, seed: int | None) -> None:
        began = perf_counter()
        try:
            observation = self._resets[stream](seed)
        except Exception as error:
            blamed = blame(error, "reset()", stream)
            raise blamed from blamed.__cause__
        try:
            self._write[stream](observation)
            self._read_mask(stream, observation, self.copies[stream].first_info, False, False)
        except Exception as error:
            problem = unreadable(error, "reset()", stream)
            raise problem from problem.__cause__
        self._ahead[stream].clear()
        self._status[stream] = READY
        self.reset_seconds += perf_counter() - began

    def tick_ahead(self, stream: int, row: np.ndarray[Any, Any]) -> None:
        """Step a copy now, with the action that a later `step` will bring, and keep the result."""
        ahead, eye = self._ahead[stream], self.eye
        self._steps[stream] = lambda _: ahead.popleft()[:-1]
        glimpse = eye.glimpse(stream) if eye else None
        try:
            observation, *rest = self._ticks[stream](self._decode(row[None])[0])
            # The env may fill the same arrays again before these have been read.
            ahead.append((copied(observation), *rest, glimpse))
        except Exception as error:
            blamed = blame(error, "step()", stream)
            raise blamed from blamed.__cause__

    def is_ahead(self, stream: int) -> bool:
        return not self.spec.is_scene and bool(self._ahead[stream])

    def glimpse_ahead(self, stream: int) -> Glimpse | None:
        """Of the env as it was before the tick that is to be reported next."""
        glimpse: Glimpse | None = self._ahead[stream][0][-1]
        return glimpse

    def has_ended_ahead(self, stream: int) -> bool:
        return any(self._ahead[stream][0][2:4])

    def _read_mask(
        self, stream: int, observation: Any, info: Any, terminated: Any, truncated: Any
    ) -> None:
        if self._masks:
            # After a termination none is needed, and the env may not expect to be asked.
            method = None if terminated else self._mask_methods[stream]
            mask, is_final = self._masks.find(observation, info, method), terminated or truncated
            if mask is not None or self._masks.is_in_use:
                target = self.slots.final if is_final else self.slots.current
                self._masks.write(target, stream, mask, is_final)

    def _after_ending(self, stream: int) -> int:
        eye = self.eye
        if eye:
            eye.last_look(stream)
        self.endings += 1
        self._episodes_left[stream] = max(0, self._episodes_left[stream] - 1)
        if not self._episodes_left[stream]:
            return PARKED
        if self.autoreset:
            self.begin(stream, None)
        return READY if self.autoreset else 0
