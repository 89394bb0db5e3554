"""Step single-agent env instances one after another."""

from __future__ import annotations

import math
from collections import deque
from functools import partial
from time import perf_counter
from typing import Any, Callable

import numpy as np

from outpace_worker.capture.hook import PendingFrame
from outpace_worker.envs.actions import each_decoder
from outpace_worker.envs.arrays import copied
from outpace_worker.envs.compat import final_info, find_attribute, method_of
from outpace_worker.envs.info_means import InfoMeans
from outpace_worker.envs.masks import MASK_METHOD, MaskReader
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.runner import Runner
from outpace_worker.envs.seeds import IsolatedGenerators, instance_seed
from outpace_worker.envs.slots import PARKED, READY, TERMINATED, TRUNCATED, Slots
from outpace_worker.errors import raise_env_error, raise_read_error
from outpace_worker.spec import Spec


class SerialRunner(Runner):
    """Steps a list of `EnvAdapter`s. Instance number i writes trajectory number i."""

    accepts_repeated_ids = True

    def __init__(
        self,
        instances: list[Any],
        spec: Spec,
        slots: Slots | None,
        first_index: int,
        heartbeat: Callable[[], None],
        masks: MaskReader | None,
    ) -> None:
        """`first_index` is the first instance's index in the whole run, which sets the seeds."""
        super().__init__(spec, slots or Slots(spec, len(instances) * spec.agents), masks)
        self.instances = instances
        self.autoreset = True  # If False, the caller calls `begin` after each episode.
        self.seeds_every_episode = False
        self._seeds = [0] * len(instances)  # The latest that each instance was reset with.
        self._first_index = first_index
        self._heartbeat = heartbeat
        self._generators: dict[int, IsolatedGenerators] = {}
        self._episodes_left: list[float] = [math.inf] * len(instances)

        self._resets: list[Any] = [instance.reset for instance in instances]
        self._real_steps: list[Any] = [instance.step for instance in instances]
        # `tick_ahead` replaces an entry with a function that returns the stored result.
        self._steps = list(self._real_steps)
        self._results_ahead: list[deque[Any]] = [deque() for _ in instances]
        self._mask_methods = [masks and method_of(each.env, MASK_METHOD) for each in instances]

        trajectories, writer = range(len(self.slots.status)), ObservationWriter(spec)
        self._decode = each_decoder(spec)
        self._write = [writer.to_row(self.slots.current, i) for i in trajectories]
        self._write_final = [writer.to_final(self.slots, i) for i in trajectories]
        self._infos: list[Any] = [None] * len(trajectories)
        self._info_means = InfoMeans(len(trajectories))
        # Writing one number to a memoryview takes half as long as writing it to an array.
        self._reward: Any = self.slots.reward.data
        self._status: Any = self.slots.status.data

    @property
    def are_all_parked(self) -> bool:
        return not any(self._episodes_left)

    def recycle_after(self, episodes: int | None) -> None:
        """Stop each instance, for recycling, after at most this many more episodes."""
        self._episodes_left = [min(left, episodes or math.inf) for left in self._episodes_left]

    def separate_global_generators(self) -> None:
        """Give each instance the random numbers that it would get in a process of its own."""
        if len(self.instances) == 1:
            return
        for instance in range(len(self.instances)):
            generators = self._generators[instance] = IsolatedGenerators()
            for functions in (self._steps, self._real_steps, self._resets):
                functions[instance] = partial(generators.call, functions[instance])

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        for instance in range(len(self.instances)):
            self.begin(instance, instance_seed(seed, self._first_index + instance))
            self._heartbeat()
        return np.arange(len(self.instances), dtype=np.int64)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        actions, steps, write = self._decode(rows), self._steps, self._write
        rewards, status, masks, infos = self._reward, self._status, self._masks, self._infos
        capture_hook, expert = self.capture_hook, self.expert
        if capture_hook:
            capture_hook.before(ids, rows)
        # Index `actions`: iterating over an array ends in an exception that costs more than a step.
        for position, trajectory in enumerate(ids.tolist()):
            try:
                result = steps[trajectory](actions[position])
            except Exception as error:
                raise_env_error(error, "step()", trajectory)
            try:
                obs, rewards[trajectory], terminated, truncated, info = result
                infos[trajectory] = info
                if terminated or truncated:
                    if self._write_final[trajectory](obs, terminated) and masks:
                        self._read_mask(trajectory, obs, info, terminated, truncated)
                    numbers = final_info(info) if info else {}
                    self.slots.final_info[trajectory] = self._info_means.finish(trajectory, numbers)
                    ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
                    status[trajectory] = ending | self._finish_episode(trajectory)
                else:
                    write[trajectory](obs)
                    if info:
                        self._info_means.add(trajectory, info)
                    if masks and (info or masks.is_in_use):
                        self._read_mask(trajectory, obs, info, False, False)
                    if expert:
                        expert.ask(trajectory, obs, False, self.instances[trajectory].env)
                    status[trajectory] = READY
            except Exception as error:
                raise_read_error(error, "step()", trajectory)
        if capture_hook:
            capture_hook.after(ids)
        return ids

    def age(self, trajectory: int) -> int:
        return int(self.instances[trajectory].age)

    def info_of(self, trajectory: int) -> Any:
        return self._infos[trajectory]

    def _call_instances(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        results = []
        for instance, adapter in enumerate(self.instances):
            member = find_attribute(adapter.env, name)
            if callable(member) and instance in self._generators:
                member = partial(self._generators[instance].call, member)
            try:
                results.append(member(*args, **kwargs) if callable(member) else member)
            except Exception as error:
                raise_env_error(error, f"{name}()", instance)
            self._heartbeat()
        return results

    def begin(self, instance: int, seed: int | None) -> None:
        start = perf_counter()
        try:
            obs = self._reset_instance(instance, seed)
        except Exception as error:
            raise_env_error(error, "reset()", instance)
        try:
            self._write[instance](obs)
            self._read_mask(instance, obs, self.instances[instance].reset_info, False, False)
            if self.expert:
                self.expert.ask(instance, obs, True, self.instances[instance].env)
        except Exception as error:
            raise_read_error(error, "reset()", instance)
        self._results_ahead[instance].clear()
        self._info_means.clear(instance)
        self._status[instance] = READY
        self.reset_seconds += perf_counter() - start

    def tick_ahead(self, trajectory: int, row: np.ndarray[Any, Any]) -> None:
        """Step an instance now, and store the result for the next call of `step`.

        With `action_delay` the next action is known early, so the env can run during inference.
        """
        results, capture_hook = self._results_ahead[trajectory], self.capture_hook
        self._steps[trajectory] = lambda _: results.popleft()[:-1]
        frame = capture_hook.render_ahead(trajectory) if capture_hook else None
        try:
            obs, *rest = self._real_steps[trajectory](self._decode(row[None])[0])
            # The env may overwrite its arrays before this observation has been read.
            results.append((copied(obs), *rest, frame))
        except Exception as error:
            raise_env_error(error, "step()", trajectory)

    def is_ahead(self, trajectory: int) -> bool:
        return not self.spec.is_multi_agent and bool(self._results_ahead[trajectory])

    def capture_ahead(self, trajectory: int) -> PendingFrame | None:
        frame: PendingFrame | None = self._results_ahead[trajectory][0][-1]
        return frame

    def has_ended_ahead(self, trajectory: int) -> bool:
        terminated, truncated = self._results_ahead[trajectory][0][2:4]
        return bool(terminated or truncated)

    def _reset_instance(self, instance: int, seed: int | None) -> Any:
        if self.seeds_every_episode:
            if seed is None:
                seed = instance_seed(self._seeds[instance], self._first_index + instance)
            self._seeds[instance] = seed
        return self._resets[instance](seed)

    def _read_mask(
        self, trajectory: int, obs: Any, info: Any, terminated: Any, truncated: Any
    ) -> None:
        if self._masks:
            # A terminal state needs no mask, and the env may not expect the call.
            method = None if terminated else self._mask_methods[trajectory]
            mask, is_final = self._masks.find(obs, info, method), terminated or truncated
            if mask is not None or self._masks.is_in_use:
                target = self.slots.final if is_final else self.slots.current
                self._masks.write(target, trajectory, mask, is_final)

    def _finish_episode(self, instance: int) -> int:
        """Reset or park an instance whose episode has ended, and return its new status bits."""
        capture_hook = self.capture_hook
        if capture_hook:
            capture_hook.render_final_state(instance)
        self.episodes_ended += 1
        self._episodes_left[instance] = max(0, self._episodes_left[instance] - 1)
        if not self._episodes_left[instance]:
            return PARKED
        if not self.autoreset:
            return 0
        self.begin(instance, None)
        return READY
