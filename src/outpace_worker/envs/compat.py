"""Step and reset an env in one way, whichever version of the gym API it was written for."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.seeds import seed_env_generators, seed_globals
from outpace_worker.errors import EnvError, UsageError, suggest
from outpace_worker.spec import Spec

_MAX_INFO_KEY_LENGTH = 1000
HINDSIGHT = "outpace.hindsight"  # A key in an episode's final info, whose value is passed on whole.

log = logging.getLogger("outpace")


class EnvAdapter:
    """Wraps one env. `step` returns Gymnasium's five values, with the reward as a float."""

    def __init__(self, env: Any, spec: Spec, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.step = self._tick if repeat == 1 else self._repeat_ticks
        self.seed_all_generators = True  # If False, a seed goes only to a `reset` that accepts one.
        self.reset_info: Any = None
        self._repeat = repeat
        self._tick_limit = tick_limit or math.inf
        self._ticks = 0
        # Gymnasium's wrappers always pass both arguments, so some envs give them no defaults.
        self._required_kwargs = {
            name: None
            for name, parameter in parameters_of(env.reset).items()
            if name in ("seed", "options") and parameter.default is parameter.empty
        }
        # A legacy observation of Tuple(anything, Dict) looks like (obs, info). The keys differ.
        paths = [*(field.path for field in spec.observations), *spec.text_paths]
        is_pair = all(path and path[0] in (0, 1) for path in paths)
        self._second_keys = {p[1] for p in paths if is_pair and p[0] == 1 and len(p) > 1}

    @property
    def age(self) -> int:
        """The number of steps so far in this episode."""
        return self._ticks // self._repeat

    def reset(self, seed: int | None = None) -> Any:
        self._ticks, self.reset_info = 0, None
        result = (
            self.env.reset(**self._required_kwargs) if seed is None else self._seeded_reset(seed)
        )
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if is_pair and (result[1] is None or isinstance(result[1], Mapping)):
            is_observation = self._second_keys and self._second_keys == set(result[1] or ())
            if not is_observation:
                result, self.reset_info = result
        return result

    def _seeded_reset(self, seed: int) -> Any:
        kwargs = {"seed": seed} if accepts_seed(self.env) else {}
        if self.seed_all_generators or not kwargs:
            seed_globals(seed)
            seed_env_generators(self.env, seed)
        return self.env.reset(**{**self._required_kwargs, **kwargs})

    def _tick(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        result = self.env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            obs, reward, terminated, truncated, info = _from_legacy_step(result)
        if not isinstance(reward, float):
            reward = as_reward(reward)
        if terminated is not False or truncated is not False:
            terminated, truncated = as_flag(terminated), as_flag(truncated)
        self._ticks += 1
        return obs, reward, terminated, truncated or self._ticks >= self._tick_limit, info

    def _repeat_ticks(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        total = 0.0
        for _ in range(self._repeat):
            # Copy the action for each tick, because an env may scale it in place.
            obs, reward, terminated, truncated, info = self._tick(_copy_action(action))
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def info_numbers(info: Any, prefix: str = "") -> dict[str, float]:
    """Return the finite numbers in an `info`, with nested keys joined by dots."""
    numbers: dict[str, float] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping) and key != HINDSIGHT:
            numbers.update(info_numbers(value, f"{prefix}{key}."))
        elif is_number(value) and key != "TimeLimit.truncated":
            number = float(value.item() if hasattr(value, "item") else value)
            if math.isfinite(number):
                numbers[f"{prefix}{key}"[:_MAX_INFO_KEY_LENGTH]] = number
    return numbers


def final_info(info: Any) -> dict[str, Any]:
    """Return the part of an episode's final `info` that is sent to the trainer."""
    numbers: dict[str, Any] = info_numbers(info) if info else {}
    if isinstance(info, dict) and HINDSIGHT in info:
        numbers[HINDSIGHT] = info[HINDSIGHT]
    return numbers


def close_env(env: Any) -> None:
    """Close an env. An error must not hide the run's result, or leave other envs open."""
    try:
        getattr(env, "close", lambda: None)()
    except KeyboardInterrupt:
        raise
    except SystemExit:  # Games often quit this way.
        pass
    except BaseException as error:
        log.warning("An env's close() raised %s: %s", type(error).__name__, error)


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def method_of(env: Any, name: str) -> Any:
    """Return a method of the env or of any env that it wraps, or None."""
    while env is not None and not callable(getattr(env, name, None)):
        env = getattr(env, "env", None)
    return getattr(env, name, None)


def find_attribute(env: Any, name: str) -> Any:
    """Search through wrappers, which do not forward attributes since Gymnasium 1.0."""
    layer, known = env, []
    while layer is not None:
        if hasattr(layer, name):
            return getattr(layer, name)
        known += dir(layer)
        layer = getattr(layer, "env", None)
    raise UsageError(f"The env has no method {name!r}.{suggest(name, known)}")


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Compiled code may have no signature, so allow any keyword.
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def accepts_seed(env: Any) -> bool:
    parameters = parameters_of(env.reset)
    if "seed" in parameters or not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return "seed" in parameters
    # A legacy wrapper passes every keyword on, to an env that may accept none.
    inner = getattr(env, "env", None)
    return accepts_seed(inner) if hasattr(inner, "reset") else True


def _from_legacy_step(result: Any) -> tuple[Any, Any, bool, bool, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 4:
        found = f"{len(result)} values" if isinstance(result, tuple) else f"{result!r:.80}"
        raise EnvError(
            f"step() returned {found}. Return (observation, reward, terminated, truncated, info)."
        ) from None
    obs, reward, done, info = result
    done = as_flag(done)
    truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
    return obs, reward, done and not truncated, truncated, info


def as_reward(reward: Any) -> float:
    try:
        is_plain = isinstance(reward, (int, np.generic))
        return float(reward if is_plain else np.asarray(to_numpy(reward)).item())
    except (TypeError, ValueError):
        raise EnvError(f"the reward is {reward!r:.80}. Return one number.") from None


def as_flag(flag: Any) -> bool:
    try:
        return bool(
            flag if isinstance(flag, (int, np.generic)) else np.asarray(to_numpy(flag)).item()
        )
    except (TypeError, ValueError):
        raise EnvError(f"terminated or truncated is {flag!r:.80}. Return one bool.") from None


def is_number(value: Any) -> bool:
    if isinstance(getattr(value, "dtype", None), np.dtype):  # NumPy's arrays, JAX's and CuPy's.
        return bool(getattr(value, "size", 0) == 1 and value.dtype.kind in "biuf")
    if hasattr(value, "numel"):  # A tensor.
        return bool(value.numel() == 1 and not value.is_complex())
    return isinstance(value, (int, float))


def _copy_action(action: Any) -> Any:
    if isinstance(action, dict):
        return {key: _copy_action(value) for key, value in action.items()}
    if isinstance(action, tuple):
        return tuple(map(_copy_action, action))
    return action.copy() if isinstance(action, np.ndarray) else action
