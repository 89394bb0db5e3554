"""The env instances in one worker of a vector env: step them, and write their outputs."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from outpace.tools.vector.layout import VectorLayout, leaves
from outpace_worker.envs.arrays import copied, to_numpy
from outpace_worker.envs.compat import as_reward
from outpace_worker.envs.rounding import RoundingCheck
from outpace_worker.errors import UsageError
from outpace_worker.ipc.serve import unpack
from outpace_worker.spec import name_of


class EnvResult(NamedTuple):
    """The outputs of one env that do not fit in shared memory. Most steps have none."""

    env: int
    info: dict[str, Any]
    final: tuple[Any, dict[str, Any]] | None  # The observation and info before a same-step reset.
    observation: Any


class WorkerEnvs:
    def __init__(self, envs: dict[int, Any], layout: VectorLayout, mode: AutoresetMode) -> None:
        self._envs, self._layout, self._mode = envs, layout, mode
        self._rows = slice(min(envs), max(envs) + 1)
        self._has_fixed_size = layout.observations is not None
        self._writers = {index: self._writer(index) for index in envs}
        self._ended: set[int] = set()
        # Observations that are plain arrays can all be written in one call.
        is_plain = isinstance(layout.observations, np.ndarray) and layout.observations.ndim > 1
        own = layout.observations[self._rows] if is_plain else None
        self._flat_obs = None if own is None else own.reshape(-1, *own.shape[2:])

    def reset(self, payload: bytes) -> list[EnvResult]:
        requests, results = pickle.loads(payload), []
        for index, env in self._envs.items():
            if index in requests:
                observation, info = env.reset(**requests[index])
                self._writers[index](observation)
                self._ended.discard(index)
                results.append(self._result(index, info, None, observation))
        return results

    def step(self, payload: bytes) -> list[EnvResult]:
        layout, ended, needs_results = self._layout, self._ended, not self._has_fixed_size
        if len(payload) > 1:
            actions = pickle.loads(payload)
        else:
            actions = layout.actions(payload[0])[self._rows].copy()  # An env may change them.
        rewards, results, observations = layout.rewards.data, [], []
        layout.terminated[self._rows] = layout.truncated[self._rows] = False
        for position, (index, env) in enumerate(self._envs.items()):
            final = None
            if index in ended:
                observation, info = self._autoreset(index, env)
                reward = 0.0
            else:
                observation, reward, terminated, truncated, info = env.step(actions[position])
                if terminated or truncated:
                    layout.terminated[index], layout.truncated[index] = (
                        bool(terminated),
                        bool(truncated),
                    )
                    if self._mode == AutoresetMode.SAME_STEP:
                        final = copied(observation), copied(info)  # The reset may reuse them.
                        observation, info = env.reset()
                    else:
                        ended.add(index)
            rewards[index] = reward if type(reward) is float else as_reward(reward)
            observations.append(observation)
            if info or final or needs_results:
                results.append(self._result(index, info, final, observation))
        self._write_all(observations)
        return results

    def apply(self, payload: bytes) -> list[Any]:
        function, arguments = unpack(payload, "the call's arguments")
        return [
            (position, function(self._envs[index], value)) for position, index, value in arguments
        ]

    def _autoreset(self, index: int, env: Any) -> Any:
        if self._mode == AutoresetMode.DISABLED:
            raise UsageError(
                f"Env {index} has ended, and autoreset is disabled. "
                "Reset it with options={'reset_mask': ...} before the next step."
            )
        self._ended.remove(index)
        return env.reset()

    def _write_all(self, observations: list[Any]) -> None:
        if self._flat_obs is not None:
            try:
                if len(set(map(len, observations))) == 1:  # Two wrong lengths may add up.
                    flat_obs = self._flat_obs
                    has_same_dtype = getattr(observations[0], "dtype", None) == flat_obs.dtype
                    may_round = flat_obs.dtype.kind == "f" and not has_same_dtype
                    np.concatenate(
                        observations, out=flat_obs, casting="same_kind" if may_round else "safe"
                    )
                    if not may_round or _is_near_zero(flat_obs):
                        return
            except (TypeError, ValueError, RuntimeError):  # The writers below name the env.
                pass
        for write, observation in zip(self._writers.values(), observations, strict=True):
            write(observation)

    def _result(self, index: int, info: Any, final: Any, observation: Any) -> EnvResult:
        return EnvResult(index, info, final, None if self._has_fixed_size else observation)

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
    """Write a value in the space's dtype, and raise an error if that changes the value."""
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
    """Return whether the values are small enough for their dtype to resolve 0.001."""
    return bool(abs(array).max(initial=0) * np.finfo(array.dtype).eps < 1e-3)
