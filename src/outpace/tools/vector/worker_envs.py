"""One worker's envs of a vector env: step them as they are, and pass on all that they say."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from outpace.tools.vector.layout import Layout, leaves
from outpace_worker.envs.arrays import copied, to_numpy
from outpace_worker.envs.compat import as_reward
from outpace_worker.envs.rounding import RoundingCheck
from outpace_worker.errors import UsageError
from outpace_worker.ipc.serve import unpack
from outpace_worker.spec import name_of


class Note(NamedTuple):
    """What does not fit in shared memory. Most steps of most envs need none."""

    env: int
    info: dict[str, Any]
    final: tuple[Any, dict[str, Any]] | None  # The observation and info before a same-step reset.
    observation: Any


class Group:
    def __init__(self, envs: dict[int, Any], layout: Layout, mode: AutoresetMode) -> None:
        self._envs, self._layout, self._mode = envs, layout, mode
        self._own = slice(min(envs), max(envs) + 1)
        self._is_fixed = layout.observations is not None
        self._writers = {index: self._writer(index) for index in envs}
        self._have_ended: set[int] = set()
        # Plain arrays, end to end, can be written in one call.
        is_plain = isinstance(layout.observations, np.ndarray) and layout.observations.ndim > 1
        own = layout.observations[self._own] if is_plain else None
        self._joined = None if own is None else own.reshape(-1, *own.shape[2:])

    def reset(self, payload: bytes) -> list[Note]:
        requests, notes = pickle.loads(payload), []
        for index, env in self._envs.items():
            if index in requests:
                observation, info = env.reset(**requests[index])
                self._writers[index](observation)
                self._have_ended.discard(index)
                notes.append(self._note(index, info, None, observation))
        return notes

    def step(self, payload: bytes) -> list[Note]:
        layout, have_ended, needs_notes = self._layout, self._have_ended, not self._is_fixed
        if len(payload) > 1:
            actions = pickle.loads(payload)
        else:
            actions = layout.actions(payload[0])[self._own].copy()  # Envs keep and change them.
        rewards, notes, observations = layout.rewards.data, [], []
        layout.terminated[self._own] = layout.truncated[self._own] = False
        for place, (index, env) in enumerate(self._envs.items()):
            final = None
            if index in have_ended:
                observation, info = self._begin_next(index, env)
                reward = 0.0
            else:
                observation, reward, terminated, truncated, info = env.step(actions[place])
                if terminated or truncated:
                    layout.terminated[index], layout.truncated[index] = (
                        bool(terminated),
                        bool(truncated),
                    )
                    if self._mode == AutoresetMode.SAME_STEP:
                        final = copied(observation), copied(info)  # The reset may reuse them.
                        observation, info = env.reset()
                    else:
                        have_ended.add(index)
            rewards[index] = reward if type(reward) is float else as_reward(reward)
            observations.append(observation)
            if info or final or needs_notes:
                notes.append(self._note(index, info, final, observation))
        self._write_all(observations)
        return notes

    def apply(self, payload: bytes) -> list[Any]:
        function, arguments = unpack(payload, "the call's arguments")
        return [(place, function(self._envs[index], value)) for place, index, value in arguments]

    def _begin_next(self, index: int, env: Any) -> Any:
        if self._mode == AutoresetMode.DISABLED:
            raise UsageError(
                f"Env {index} has ended, and autoreset is disabled. "
                "Reset it with options={'reset_mask': ...} before the next step."
            )
        self._have_ended.remove(index)
        return env.reset()

    def _write_all(self, observations: list[Any]) -> None:
        if self._joined is not None:
            try:
                if len(set(map(len, observations))) == 1:  # Two wrong lengths may add up.
                    joined = self._joined
                    is_alike = getattr(observations[0], "dtype", None) == joined.dtype
                    may_round = joined.dtype.kind == "f" and not is_alike
                    np.concatenate(
                        observations, out=joined, casting="same_kind" if may_round else "safe"
                    )
                    if not may_round or _is_near_zero(joined):
                        return
            except (TypeError, ValueError, RuntimeError):  # One by one, to say which is wrong.
                pass
        for write, observation in zip(self._writers.values(), observations, strict=True):
            write(observation)

    def _note(self, index: int, info: Any, final: Any, observation: Any) -> Note:
        return Note(index, info, final, None if self._is_fixed else observation)

    def _writer(self, index: int) -> Callable[[Any], None]:
        tree = self._layout.observations
        parts = []
        for path, array in leaves(() if tree is None else tree):
            name = f"Env {index}'s {name_of(path)}"
            rounding = RoundingCheck(name, "Declare a float64 Box.")
            parts.append((path, array[index, ...], name, rounding))

        def write(observation: Any) -> None:
            for path, target, name, rounding in parts:
                value = observation
                for key in path:
                    value = value[key]
                # Assignment alone would broadcast a wrong shape, and wrap a wrong value around.
                if getattr(value, "dtype", None) is target.dtype and value.shape == target.shape:
                    target[...] = value
                else:
                    _write_converted(target, value, name, rounding)

        return write


def _write_converted(target: Any, value: Any, name: str, rounding: RoundingCheck) -> None:
    """Into the space's dtype, which must keep what the env said."""
    given = np.asarray(to_numpy(value))
    if given.shape != target.shape:
        raise ValueError(f"{name} has shape {given.shape}, but its space says {target.shape}.")
    # Integers are compared below. Fractions in a space of integers are refused, as Gymnasium does.
    try:
        np.copyto(target, given, casting="unsafe" if given.dtype.kind in "biu" else "same_kind")
    except TypeError as error:
        raise TypeError(f"{name}: {error}. Declare the dtype that the env returns.") from None
    if given.dtype == target.dtype:
        return
    is_lost = target != given if target.dtype.kind != "f" else np.isinf(target) > np.isinf(given)
    if is_lost.any():
        raise ValueError(
            f"{name} holds {given[is_lost].flat[0]}, but its space is of {target.dtype}, where "
            f"that would be {target[is_lost].flat[0]}. Declare a dtype that holds its values."
        )
    if target.dtype.kind == "f" and not _is_near_zero(target) and np.isfinite(given).all():
        rounding.see(given.reshape(-1, 1), target.reshape(-1, 1))


def _is_near_zero(array: Any) -> bool:
    """So near that its floats have room for the thousandths."""
    return bool(abs(array).max(initial=0) * np.finfo(array.dtype).eps < 1e-3)
