"""Step single envs one after another, each as one stream."""

from __future__ import annotations

import math
from collections import deque
from functools import partial
from time import perf_counter
from typing import Any, Callable

import numpy as np

from outpace_worker.capture.hook import CaptureHook, PendingFrame
from outpace_worker.envs.actions import each_decoder
from outpace_worker.envs.arrays import copied
from outpace_worker.envs.compat import final_info, find_attribute, method_of
from outpace_worker.envs.masks import METHOD, MaskReader
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.seeds import GlobalsOfItsOwn, instance_seed
from outpace_worker.envs.slots import PARKED, READY, TERMINATED, TRUNCATED, Slots
from outpace_worker.errors import blame, unreadable
from outpace_worker.spec import Spec


class SerialRunner:
    """Single envs behind the interface that `VectorCopies` shares."""

    resets_unseen = False  # Whether an episode's last scene may be gone before it can be looked at.

    def __init__(
        self,
        instances: list[Any],
        spec: Spec,
        slots: Slots | None,
        first: int,
        show_life: Callable[[], None],
        masks: MaskReader | None,
    ) -> None:
        """Each is a `Copy`. `first` is the number of the first in the whole run, for its seeds."""
        self.spec = spec
        self.slots = slots or Slots(spec, len(instances) * spec.agents)
        self.reset_seconds = 0.0
        self.endings = 0
        self.autoreset = True  # Or else the caller calls `begin` after an ending.
        self.instances = instances
        self.capture_hook: CaptureHook | None = (
            None  # Another thread sets it, while someone watches.
        )
        self._infos: list[Any] = [None] * len(self.slots.status)
        self._first = first
        self._show_life = show_life
        self._own_globals: dict[int, GlobalsOfItsOwn] = {}
        self._steps: list[Any] = [instance.step for instance in instances]
        self._resets: list[Any] = [instance.reset for instance in instances]
        self._ahead: list[deque[Any]] = [deque() for _ in instances]
        self._ticks = list(self._steps)  # What really steps, whatever stands in `_steps`.
        self._episodes_left: list[float] = [math.inf] * len(instances)
        self._decode = each_decoder(spec)
        writer = ObservationWriter(spec)
        self._write = [writer.to_row(self.slots.current, i) for i in range(len(self.slots.status))]
        self._write_final = [writer.to_final(self.slots, i) for i in range(len(self.slots.status))]
        self._masks = masks
        self._mask_methods = [masks and method_of(instance.env, METHOD) for instance in instances]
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
        for trajectory in range(len(self.instances)) if len(self.instances) > 1 else ():
            own = self._own_globals[trajectory] = GlobalsOfItsOwn()
            for calls in (self._steps, self._ticks, self._resets):
                calls[trajectory] = partial(own.call, calls[trajectory])

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        """Start every copy afresh, and return the streams that have reported."""
        for trajectory in range(len(self.instances)):
            self.begin(trajectory, instance_seed(seed, self._first + trajectory))
            self._show_life()
        return np.arange(len(self.instances), dtype=np.int64)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Apply one action row to each stream, and return the streams that have reported."""
        actions, steps, write = self._decode(rows), self._steps, self._write
        rewards, status, masks, infos = self._reward, self._status, self._masks, self._infos
        capture_hook = self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        # Indexed, since iterating over an array ends in an exception that costs more than a step.
        for position, trajectory in enumerate(ids.tolist()):
            try:
                step = steps[trajectory](actions[position])
            except Exception as error:
                blamed = blame(error, "step()", trajectory)
                raise blamed from blamed.__cause__
            try:
                observation, rewards[trajectory], terminated, truncated, info = step
                infos[trajectory] = info
                if terminated or truncated:
                    if self._write_final[trajectory](observation, terminated) and masks:
                        self._read_mask(trajectory, observation, info, terminated, truncated)
                    self.slots.final_info[trajectory] = final_info(info) if info else {}
                    ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
                    status[trajectory] = ending | self._after_ending(trajectory)
                else:
                    write[trajectory](observation)
                    if masks and (info or masks.is_in_use):
                        self._read_mask(trajectory, observation, info, False, False)
                    status[trajectory] = READY
            except Exception as error:
                problem = unreadable(error, "step()", trajectory)
                raise problem from problem.__cause__
        if capture_hook:
            capture_hook.after(ids)
        return ids

    def age(self, trajectory: int) -> int:
        """The steps that its env has taken in this episode."""
        return int(self.instances[trajectory].age)

    def info_of(self, trajectory: int) -> Any:
        return self._infos[trajectory]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for trajectory, instance in enumerate(self.instances):
            found = find_attribute(instance.env, name)
            if callable(found) and trajectory in self._own_globals:
                found = partial(self._own_globals[trajectory].call, found)
            try:
                results.append(found(*args, **kwargs) if callable(found) else found)
            except Exception as error:
                raise blame(error, f"{name}()", trajectory) from error
            self._show_life()
        return results

    def begin(self, trajectory: int, seed: int | None) -> None:
        began = perf_counter()
        try:
            observation = self._resets[trajectory](seed)
        except Exception as error:
            blamed = blame(error, "reset()", trajectory)
            raise blamed from blamed.__cause__
        try:
            self._write[trajectory](observation)
            self._read_mask(
                trajectory, observation, self.instances[trajectory].first_info, False, False
            )
        except Exception as error:
            problem = unreadable(error, "reset()", trajectory)
            raise problem from problem.__cause__
        self._ahead[trajectory].clear()
        self._status[trajectory] = READY
        self.reset_seconds += perf_counter() - began

    def tick_ahead(self, trajectory: int, row: np.ndarray[Any, Any]) -> None:
        """Step a copy now, with the action that a later `step` will bring, and keep the result."""
        ahead, capture_hook = self._ahead[trajectory], self.capture_hook
        self._steps[trajectory] = lambda _: ahead.popleft()[:-1]
        capture = capture_hook.capture(trajectory) if capture_hook else None
        try:
            observation, *rest = self._ticks[trajectory](self._decode(row[None])[0])
            # The env may fill the same arrays again before these have been read.
            ahead.append((copied(observation), *rest, capture))
        except Exception as error:
            blamed = blame(error, "step()", trajectory)
            raise blamed from blamed.__cause__

    def is_ahead(self, trajectory: int) -> bool:
        return not self.spec.is_multi_agent and bool(self._ahead[trajectory])

    def capture_ahead(self, trajectory: int) -> PendingFrame | None:
        """Of the env as it was before the tick that is to be reported next."""
        capture: PendingFrame | None = self._ahead[trajectory][0][-1]
        return capture

    def has_ended_ahead(self, trajectory: int) -> bool:
        return any(self._ahead[trajectory][0][2:4])

    def _read_mask(
        self, trajectory: int, observation: Any, info: Any, terminated: Any, truncated: Any
    ) -> None:
        if self._masks:
            # After a termination none is needed, and the env may not expect to be asked.
            method = None if terminated else self._mask_methods[trajectory]
            mask, is_final = self._masks.find(observation, info, method), terminated or truncated
            if mask is not None or self._masks.is_in_use:
                target = self.slots.final if is_final else self.slots.current
                self._masks.write(target, trajectory, mask, is_final)

    def _after_ending(self, trajectory: int) -> int:
        capture_hook = self.capture_hook
        if capture_hook:
            capture_hook.last_look(trajectory)
        self.endings += 1
        self._episodes_left[trajectory] = max(0, self._episodes_left[trajectory] - 1)
        if not self._episodes_left[trajectory]:
            return PARKED
        if self.autoreset:
            self.begin(trajectory, None)
        return READY if self.autoreset else 0
