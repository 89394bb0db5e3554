"""Step a Gymnasium vector env, in any autoreset mode, with each of its copies as one stream."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from outpace_worker.capture.hook import CaptureHook
from outpace_worker.envs.actions import batch_decoder
from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.compat import info_numbers, method_of, unwrapped
from outpace_worker.envs.masks import KEY, METHOD, MaskReader, ask
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.seeds import instance_seed, seed_globals
from outpace_worker.envs.slots import READY, TERMINATED, TRUNCATED, Slots
from outpace_worker.errors import EnvError, UsageError, blame, unreadable
from outpace_worker.spec import Spec

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
# Where a same-step reset leaves the last observation: since Gymnasium 1.1, to 0.29, and in gym.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")

log = logging.getLogger("outpace")


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_observation_space")


class VectorRunner:
    """A vector env behind the interface that `Copies` shares.

    All copies tick together, but a stream reports only when it has something new: not while it
    repeats an action, and without READY while it waits for a next-step reset.
    """

    resets_unseen = True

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
        self.spec = spec
        self.slots = slots or Slots(spec, count)
        self.reset_seconds = 0.0
        self.env = env
        self.capture_hook: CaptureHook | None = None
        self._info: Any = None
        self._mode = _autoreset_mode(env)
        # Same-step autoreset overwrites the final observation of an env that reuses its array.
        self._may_overwrite = self._mode in (SAME_STEP, None)
        self._before: list[Any] = []  # Until that is ruled out, what came before a truncation.
        self._warned = False
        self._repeat = repeat
        self._tick_limit = tick_limit
        if tick_limit and not (self._mode == DISABLED or _resets_singly(env)):
            raise UsageError(
                f"max_episode_steps needs to reset one copy at a time, which "
                f"{type(env).__name__} may not do. Give the env its own time limit instead."
            )
        self._decode = batch_decoder(spec)
        writer = ObservationWriter(spec)
        self._write = writer.to_all_rows(self.slots.current)
        self._write_final = [writer.to_final(self.slots, i) for i in range(count)]
        self._masks, self._mask_method = masks, _mask_method(env) if masks else None
        self._everyone = np.arange(count, dtype=np.int64)
        self._actions = np.zeros((count, spec.action_size))
        self._ticks = np.zeros(count, np.int64)  # Into the episode; -1 before a next-step reset.

    @property
    def has_masks(self) -> bool:
        return bool(self._masks and self._masks.is_in_use)

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        """Start every copy afresh, and return the streams that have reported."""
        first_seed = instance_seed(seed, 0)  # A vector env counts up from it.
        seed_globals(first_seed)
        self._reset(seed=first_seed)
        self._ticks[:] = 0
        self.slots.status[:] = READY
        return self._everyone

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Apply one action row to each stream, and return the streams that have reported."""
        self._actions[ids] = rows
        capture_hook = self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        try:
            result = self.env.step(self._decode(self._actions))
        except Exception as error:
            blamed = blame(error, "step()", None)
            raise blamed from blamed.__cause__
        try:
            reported = self._tick(ids, result)
        except Exception as error:
            problem = unreadable(error, "step()", None)
            raise problem from problem.__cause__
        if capture_hook:
            capture_hook.after(reported)
        return reported

    def age(self, trajectory: int) -> int:
        return int(self._ticks[trajectory]) // self._repeat

    def info_of(self, trajectory: int) -> Any:
        return _info_of(self._info, trajectory)

    def is_ahead(self, trajectory: int) -> bool:
        return False

    def capture_ahead(self, trajectory: int) -> None:
        """It never ticks ahead."""

    def begin(self, trajectory: int, seed: int | None) -> None:
        raise NotImplementedError("A vector env begins its episodes by itself.")

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        base = unwrapped(self.env)
        if not hasattr(base, "call"):
            raise UsageError(
                f"{type(base).__name__} has no call() to reach its copies with. "
                "Train on single envs, or give it one."
            )
        try:
            return list(base.call(name, *args, **kwargs))
        except Exception as error:
            raise blame(error, f"{name}()", None) from error

    def _tick(self, acted: np.ndarray[Any, Any], result: Any) -> np.ndarray[Any, Any]:
        slots = self.slots
        observations, reward, terminated, truncated, info = result
        shape = slots.reward.shape
        reward = _column(reward, shape)
        terminated, truncated = _column(terminated, shape), _column(truncated, shape)
        if self._may_overwrite and truncated.any():
            self._before = [array.copy() for array in slots.current.arrays]
        self._write(observations)
        self._info = info
        self._ticks += 1
        if self._repeat == 1:
            slots.reward[:] = reward
        else:
            slots.reward[acted] = 0.0
            slots.reward += reward
        slots.status[:] = READY
        ended = np.logical_or(terminated, truncated)
        cut = ~ended & (self._ticks >= self._tick_limit) if self._tick_limit else None
        if cut is not None:
            ended, truncated = ended | cut, np.logical_or(truncated, cut)
        self._read_masks(observations, info, ended)
        if ended.any():
            self._end_episodes(ended, cut, terminated, truncated, info)
        if self._repeat == 1:
            return self._everyone
        return np.flatnonzero(ended | (self._ticks % self._repeat == 0))

    def _end_episodes(
        self, ended: Any, cut: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        slots = self.slots
        to_reset = np.zeros_like(ended)
        for trajectory in np.flatnonzero(ended).tolist():
            final_info = _info_of(info, trajectory)
            key = next((key for key in _FINAL_KEYS if key in final_info), None)
            self._mode = self._mode or (SAME_STEP if key else NEXT_STEP)
            self._may_overwrite &= self._mode == SAME_STEP
            mode = DISABLED if cut is not None and cut[trajectory] else self._mode
            if mode == SAME_STEP:
                if not (key or terminated[trajectory]):
                    raise EnvError(
                        "it resets in the same step but its info has no 'final_obs'. "
                        "Add it, or correct metadata['autoreset_mode']."
                    )
                observation = final_info.pop(key, None)
                final_info = final_info.get("final_info", final_info)
                if self._write_final[trajectory](observation, terminated[trajectory]):
                    if self._may_overwrite:
                        self._replace_if_overwritten(trajectory, terminated[trajectory])
                    if self._masks:
                        mask = self._masks.find(observation, final_info)
                        self._masks.write(slots.final, trajectory, mask, is_final=True)
            else:
                slots.keep_as_final(trajectory)
            slots.final_info[trajectory] = info_numbers(final_info)
            slots.status[trajectory] = (
                (0 if mode == NEXT_STEP else READY)
                | (TERMINATED if terminated[trajectory] else 0)
                | (TRUNCATED if truncated[trajectory] else 0)
            )
            self._ticks[trajectory] = -1 if mode == NEXT_STEP else 0
            to_reset[trajectory] = mode == DISABLED
        if to_reset.any():
            # What a partial reset returns for the other copies may be stale.
            kept = [array[~to_reset] for array in slots.current.arrays]
            self._reset(options={"reset_mask": to_reset.copy()})
            for array, rows in zip(slots.current.arrays, kept):
                array[~to_reset] = rows

    def _read_masks(self, observations: Any, info: Any, may_be_final: Any) -> None:
        masks, method = self._masks, self._mask_method
        if not (
            masks and (method or masks.is_in_use or (isinstance(info, Mapping) and KEY in info))
        ):
            return
        asked = ask(method) if method else None
        for trajectory in self._everyone.tolist():
            observed = (
                _info_of(observations, trajectory) if isinstance(observations, Mapping) else None
            )
            mask = masks.find(observed, _info_of(info, trajectory))
            mask = asked[trajectory] if mask is None and asked is not None else mask
            masks.write(self.slots.current, trajectory, mask, may_be_final[trajectory])

    def _replace_if_overwritten(self, trajectory: int, terminated: Any) -> None:
        """Gymnasium keeps a final observation by reference, and then resets the env.

        The observation before is then a far better guess than the next episode's first.
        """
        final, current = self.slots.final, self.slots.current
        sensed = slice(sum(field.size for field in self.spec.sensed_vectors))
        pairs = [(final.vector[:, sensed], current.vector[:, sensed])]
        pairs += zip(final.images, current.images)
        self._may_overwrite = all(np.array_equal(a[trajectory], b[trajectory]) for a, b in pairs)
        if not self._may_overwrite or terminated:
            return
        for array, before in zip(final.arrays, self._before):
            array[trajectory] = before[trajectory]
        if not self._warned:
            self._warned = True
            log.warning(
                "The final observation of a truncated episode seems to be overwritten by the "
                "reset in the same step. The observation before it is used instead."
            )

    def _reset(self, **keywords: Any) -> None:
        began = perf_counter()
        try:
            result = self.env.reset(**keywords)
        except Exception as error:
            blamed = blame(error, "reset()", None)
            raise blamed from blamed.__cause__
        try:
            observations, info = result
            self._write(observations)
            is_reset = keywords.get("options", {}).get("reset_mask", self._everyone >= 0)
            self._read_masks(observations, info, may_be_final=~is_reset)
        except Exception as error:
            problem = unreadable(error, "reset()", None)
            raise problem from problem.__cause__
        self.reset_seconds += perf_counter() - began


def _column(values: Any, shape: tuple[int, ...]) -> Any:
    """An array with one value for each copy."""
    if type(values) is np.ndarray and values.shape == shape:
        return values
    return np.asarray(to_numpy(values)).reshape(shape)


def _mask_method(env: Any) -> Any:
    """The vector env's own, or one that asks each of its copies if they have one."""
    base, stock = unwrapped(env), _stock_class(env)
    if method_of(env, METHOD) or stock is None:
        return method_of(env, METHOD)
    if hasattr(base, "envs"):
        methods = [method_of(each, METHOD) for each in base.envs]
        return (lambda: [method() for method in methods]) if all(methods) else None
    # Before Gymnasium 1.0 there is no way to ask: a missing attribute ends the env's process.
    can_ask = hasattr(sys.modules[stock.__module__.partition(".")[0]].Env, "has_wrapper_attr")
    has_one = can_ask and all(base.call("has_wrapper_attr", METHOD))
    return partial(base.call, METHOD) if has_one else None


def _autoreset_mode(env: Any) -> str | None:
    """None if it declares none. Then its first ending shows which it is."""
    # The attribute comes first: vector envs of one class can share, and overwrite, one metadata.
    mode = getattr(unwrapped(env), "autoreset_mode", None)
    mode = mode or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return str(getattr(mode, "value", mode)) if mode else None


def _stock_class(env: Any) -> type | None:
    """The sync or async vector env of Gymnasium or gym that it is, if any."""
    for kind in type(unwrapped(env)).__mro__:
        is_theirs = kind.__module__.startswith(("gym.", "gymnasium."))
        if is_theirs and kind.__name__ in ("SyncVectorEnv", "AsyncVectorEnv"):
            return kind
    return None


def _resets_singly(env: Any) -> bool:
    """Whether it is known to honour `reset_mask`, which came with `autoreset_mode`."""
    return bool(_stock_class(env)) and hasattr(unwrapped(env), "autoreset_mode")


def _info_of(info: Any, trajectory: int) -> dict[Any, Any]:
    """One copy's share of a vector env's info, where `_key` says which copies have `key`."""
    if not isinstance(info, Mapping):
        return dict(info[trajectory]) if info else {}
    share = {}
    for key, value in info.items():
        present = info.get(f"_{key}")
        if str(key).startswith("_") or (present is not None and not present[trajectory]):
            continue
        if isinstance(value, Mapping):
            share[key] = _info_of(value, trajectory)
        elif isinstance(value, (list, tuple)) or np.ndim(value):
            share[key] = value[trajectory]
    return share
