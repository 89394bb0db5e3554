"""Step a Gymnasium vector env, in any autoreset mode."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from outpace_worker.envs import vector_api
from outpace_worker.envs.actions import batch_decoder
from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.compat import info_numbers, unwrapped
from outpace_worker.envs.info_means import VectorInfoMeans
from outpace_worker.envs.masks import KEY, MaskReader, call_mask_method
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.runner import Runner
from outpace_worker.envs.seeds import instance_seed, seed_globals
from outpace_worker.envs.slots import READY, TERMINATED, TRUNCATED, Slots
from outpace_worker.envs.vector_api import DISABLED, NEXT_STEP, SAME_STEP, instance_info
from outpace_worker.errors import EnvError, UsageError, raise_env_error, raise_read_error
from outpace_worker.spec import Spec

log = logging.getLogger("outpace")


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_observation_space")


class VectorRunner(Runner):
    """Steps a vector env, whose instances all tick together.

    An instance has no result while it repeats an action. While it waits for a next-step reset,
    its status lacks READY.
    """

    resets_before_render = True

    def __init__(
        self,
        env: Any,
        spec: Spec,
        slots: Slots | None,
        repeat: int,
        tick_limit: int | None,
        masks: MaskReader | None,
    ) -> None:
        count = env.num_envs
        super().__init__(spec, slots or Slots(spec, count), masks)
        self.env = env
        self._repeat = repeat
        self._tick_limit = tick_limit
        self._mode = vector_api.autoreset_mode(env)  # If None, the first episode's end shows it.
        if tick_limit and not (self._mode == DISABLED or vector_api.supports_reset_mask(env)):
            raise UsageError(
                f"max_episode_steps needs to reset one env instance at a time, which "
                f"{type(env).__name__} may not do. Give the env its own time limit instead."
            )
        self._decode = batch_decoder(spec)
        writer = ObservationWriter(spec)
        self._write = writer.to_all_rows(self.slots.current)
        self._write_final = [writer.to_final(self.slots, i) for i in range(count)]
        self._mask_method = vector_api.mask_method(env) if masks else None
        self._all_ids = np.arange(count, dtype=np.int64)
        self._actions = np.zeros((count, spec.action_size))
        self._ticks = np.zeros(count, np.int64)  # In this episode, or -1 before a next-step reset.
        self._info: Any = None
        self._info_means = VectorInfoMeans(count)
        # A same-step reset overwrites the final observation if the env reuses its array. Until
        # that is ruled out, the observations before each truncation are kept as a substitute.
        self._may_overwrite = self._mode in (SAME_STEP, None)
        self._previous_obs: list[Any] = []
        self._has_warned = False

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        first_seed = instance_seed(seed, 0)  # The vector env adds each instance's index.
        seed_globals(first_seed)
        self._reset(seed=first_seed)
        self._ticks[:] = 0
        for trajectory in self._all_ids.tolist():
            self._info_means.clear(trajectory)
        self.slots.status[:] = READY
        return self._all_ids

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        self._actions[ids] = rows
        capture_hook = self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        try:
            result = self.env.step(self._decode(self._actions))
        except Exception as error:
            raise_env_error(error, "step()", None)
        try:
            reported = self._read_tick(ids, result)
        except Exception as error:
            raise_read_error(error, "step()", None)
        if capture_hook:
            capture_hook.after(reported)
        return reported

    def age(self, trajectory: int) -> int:
        return int(self._ticks[trajectory]) // self._repeat

    def info_of(self, trajectory: int) -> Any:
        return instance_info(self._info, trajectory)

    def _call_instances(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        base = unwrapped(self.env)
        if not hasattr(base, "call"):
            raise UsageError(
                f"{type(base).__name__} has no call() method to reach its env instances. "
                "Train on single envs, or add that method."
            )
        try:
            return list(base.call(name, *args, **kwargs))
        except Exception as error:
            raise_env_error(error, f"{name}()", None)

    def _read_tick(self, acted: np.ndarray[Any, Any], result: Any) -> np.ndarray[Any, Any]:
        slots = self.slots
        obs, reward, terminated, truncated, info = result
        shape = slots.reward.shape
        reward = _column(reward, shape)
        terminated, truncated = _column(terminated, shape), _column(truncated, shape)
        if self._may_overwrite and truncated.any():
            self._previous_obs = [array.copy() for array in slots.current.arrays]
        self._write(obs)
        self._info = info
        self._ticks += 1
        if self._repeat == 1:
            slots.reward[:] = reward
        else:
            slots.reward[acted] = 0.0
            slots.reward += reward
        slots.status[:] = READY
        ended = np.logical_or(terminated, truncated)
        timed_out = ~ended & (self._ticks >= self._tick_limit) if self._tick_limit else None
        if timed_out is not None:
            ended, truncated = ended | timed_out, np.logical_or(truncated, timed_out)
        self._read_masks(obs, info, ended)
        if info:  # A tick that resets an instance is not a step.
            is_step = (self._ticks > 0) & (self._ticks % self._repeat == 0)
            self._info_means.add_batch(info, is_step & ~ended)
        if self.expert:
            self._ask_expert(obs, ~ended & (self._ticks % self._repeat == 0), self._ticks == 0)
        if ended.any():
            self._end_episodes(ended, timed_out, terminated, truncated, info)
            if self.expert and self._mode == SAME_STEP:
                self._ask_expert(obs, ended if timed_out is None else ended & ~timed_out, ended)
        if self._repeat == 1:
            return self._all_ids
        return np.flatnonzero(ended | (self._ticks % self._repeat == 0))

    def _end_episodes(
        self, ended: Any, timed_out: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """`timed_out` marks the episodes that hit Outpace's time limit, unknown to the env."""
        slots, ids = self.slots, np.flatnonzero(ended).tolist()
        self.episodes_ended += len(ids)
        to_reset = np.zeros_like(ended)
        for i in ids:
            final_info = instance_info(info, i)
            key = next((key for key in vector_api.FINAL_OBS_KEYS if key in final_info), None)
            self._mode = self._mode or (SAME_STEP if key else NEXT_STEP)
            self._may_overwrite &= self._mode == SAME_STEP
            mode = DISABLED if timed_out is not None and timed_out[i] else self._mode
            if mode == SAME_STEP:
                final_info = self._read_final_from_info(i, final_info, key, terminated[i])
            else:
                slots.keep_as_final(i)
            slots.final_info[i] = self._info_means.finish(i, info_numbers(final_info))
            slots.status[i] = (
                (0 if mode == NEXT_STEP else READY)
                | (TERMINATED if terminated[i] else 0)
                | (TRUNCATED if truncated[i] else 0)
            )
            self._ticks[i] = -1 if mode == NEXT_STEP else 0
            to_reset[i] = mode == DISABLED
        if to_reset.any():
            # A partial reset may return stale observations for the other instances.
            others = [array[~to_reset] for array in slots.current.arrays]
            self._reset(options={"reset_mask": to_reset.copy()})
            for array, rows in zip(slots.current.arrays, others):
                array[~to_reset] = rows

    def _read_final_from_info(self, i: int, info: Any, key: str | None, terminated: Any) -> Any:
        """Write the final observation that a same-step reset left. Return the final info."""
        if not (key or terminated):
            raise EnvError(
                "it resets in the same step but its info has no 'final_obs'. "
                "Add it, or correct metadata['autoreset_mode']."
            )
        obs = info.pop(key, None)
        info = info.get("final_info", info)
        if self._write_final[i](obs, terminated):
            if self._may_overwrite:
                self._replace_if_overwritten(i, terminated)
            if self._masks:
                self._masks.write(self.slots.final, i, self._masks.find(obs, info), is_final=True)
        return info

    def _replace_if_overwritten(self, i: int, terminated: Any) -> None:
        """Use the previous observation if the final one equals the next episode's first."""
        final, current = self.slots.final, self.slots.current
        from_env = slice(self.spec.env_vector_size)
        pairs = [(final.vector[:, from_env], current.vector[:, from_env])]
        pairs += zip(final.images, current.images)
        self._may_overwrite = all(np.array_equal(a[i], b[i]) for a, b in pairs)
        if not self._may_overwrite or terminated:
            return
        for array, previous in zip(final.arrays, self._previous_obs):
            array[i] = previous[i]
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The final observation of a truncated episode seems to be overwritten by the "
                "reset in the same step. The observation before it is used instead."
            )

    def _read_masks(self, obs: Any, info: Any, may_be_final: Any) -> None:
        masks, method = self._masks, self._mask_method
        if not masks:
            return
        if not (method or masks.is_in_use or (isinstance(info, Mapping) and KEY in info)):
            return
        from_method = call_mask_method(method) if method else None
        for i in self._all_ids.tolist():
            own_obs = instance_info(obs, i) if isinstance(obs, Mapping) else None
            mask = masks.find(own_obs, instance_info(info, i))
            if mask is None and from_method is not None:
                mask = from_method[i]
            masks.write(self.slots.current, i, mask, may_be_final[i])

    def _ask_expert(self, obs: Any, needs_action: Any, is_first: Any) -> None:
        if self.expert:
            for i in np.flatnonzero(needs_action).tolist():
                self.expert.ask(i, _instance_obs(obs, i), is_first[i], env=None)

    def _reset(self, **kwargs: Any) -> None:
        start = perf_counter()
        try:
            result = self.env.reset(**kwargs)
        except Exception as error:
            raise_env_error(error, "reset()", None)
        try:
            obs, info = result
            self._write(obs)
            was_reset = kwargs.get("options", {}).get("reset_mask", self._all_ids >= 0)
            self._read_masks(obs, info, may_be_final=~was_reset)
            self._ask_expert(obs, was_reset, was_reset)
        except Exception as error:
            raise_read_error(error, "reset()", None)
        self.reset_seconds += perf_counter() - start


def _instance_obs(obs: Any, instance: int) -> Any:
    if isinstance(obs, Mapping):
        return {key: _instance_obs(part, instance) for key, part in obs.items()}
    if isinstance(obs, tuple) and not isinstance(obs[0], str):  # Texts are batched in a tuple.
        return tuple(_instance_obs(part, instance) for part in obs)
    return obs[instance]


def _column(values: Any, shape: tuple[int, ...]) -> Any:
    """Return an array with one value for each instance."""
    if type(values) is np.ndarray and values.shape == shape:
        return values
    return np.asarray(to_numpy(values)).reshape(shape)
