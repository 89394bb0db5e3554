"""One worker's envs of a vector env: step them as they are, and pass on all that they say."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from outpace.vectors.layout import Layout, leaves
from outpace_worker.errors import UsageError
from outpace_worker.host import unpack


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
                    layout.terminated[index], layout.truncated[index] = terminated, truncated
                    if self._mode == AutoresetMode.SAME_STEP:
                        final = _kept(observation), _kept(info)  # The reset may reuse them.
                        observation, info = env.reset()
                    else:
                        have_ended.add(index)
            rewards[index] = reward if type(reward) is float else float(np.asarray(reward).item())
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
                    np.concatenate(observations, out=self._joined)
                    return
            except (TypeError, ValueError):  # One by one, to say which is wrong.
                pass
        for write, observation in zip(self._writers.values(), observations, strict=True):
            write(observation)

    def _note(self, index: int, info: Any, final: Any, observation: Any) -> Note:
        return Note(index, info, final, None if self._is_fixed else observation)

    def _writer(self, index: int) -> Callable[[Any], None]:
        tree = self._layout.observations
        parts = [(path, array[index, ...]) for path, array in leaves(() if tree is None else tree)]

        def write(observation: Any) -> None:
            for path, target in parts:
                value = observation
                for key in path:
                    value = value[key]
                # Assignment alone would broadcast a wrong shape in silence.
                if (
                    getattr(value, "shape", None) != target.shape
                    and np.shape(value) != target.shape
                ):
                    raise ValueError(
                        f"Env {index}'s observation{''.join(f'[{key!r}]' for key in path)} has "
                        f"shape {np.shape(value)}, but its space says {target.shape}."
                    )
                if getattr(value, "dtype", None) is target.dtype:
                    target[...] = value
                else:
                    np.copyto(target, value, casting="same_kind")

        return write


def _kept(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return {} if type(value) is dict and not value else deepcopy(value)
