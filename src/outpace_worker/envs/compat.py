"""One way to step and reset, whichever generation of the gym API an env was written for."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from outpace_worker.envs.arrays import to_numpy
from outpace_worker.envs.seeds import seed_globals, seed_own_generators
from outpace_worker.errors import EnvError, UsageError, suggest
from outpace_worker.spec import Spec

_LONGEST_INFO_KEY = 1000
HINDSIGHT = "outpace.hindsight"  # A key of an episode's last info, which is passed on whole.

log = logging.getLogger("outpace")


class EnvAdapter:
    """One env. `step` returns the five values of Gymnasium, the reward as a float."""

    def __init__(self, env: Any, spec: Spec, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.step = self._tick if repeat == 1 else self._repeat_ticks
        self.seeds_all = True  # Or else a seed goes to `reset` alone, if that takes one.
        self.first_info: Any = None  # Of the episode under way.
        self._repeat = repeat
        self._tick_limit = tick_limit or math.inf
        self._ticks = 0
        # Gymnasium's wrappers always pass both, so people forget to give them defaults.
        self._required = {
            name: None
            for name, parameter in parameters_of(env.reset).items()
            if name in ("seed", "options") and parameter.default is parameter.empty
        }
        # An old-style observation of Tuple(anything, Dict) looks just like (observation, info).
        paths = [*(field.path for field in spec.observations), *spec.text_paths]
        is_pair = all(path and path[0] in (0, 1) for path in paths)
        self._second_keys = {p[1] for p in paths if is_pair and p[0] == 1 and len(p) > 1}

    @property
    def age(self) -> int:
        """Decisions into the episode."""
        return self._ticks // self._repeat

    def reset(self, seed: int | None = None) -> Any:
        self._ticks, self.first_info = 0, None
        result = self.env.reset(**self._required) if seed is None else self._seeded_reset(seed)
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if is_pair and (result[1] is None or isinstance(result[1], Mapping)):
            is_observation = self._second_keys and self._second_keys == set(result[1] or ())
            if not is_observation:
                result, self.first_info = result
        return result

    def _seeded_reset(self, seed: int) -> Any:
        keywords = {"seed": seed} if takes_a_seed(self.env) else {}
        if self.seeds_all or not keywords:
            seed_globals(seed)
            seed_own_generators(self.env, seed)
        return self.env.reset(**{**self._required, **keywords})

    def _tick(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            observation, reward, terminated, truncated, info = _from_old_step(result)
        if not isinstance(reward, float):
            reward = as_reward(reward)
        if terminated is not False or truncated is not False:
            terminated, truncated = as_flag(terminated), as_flag(truncated)
        self._ticks += 1
        return observation, reward, terminated, truncated or self._ticks >= self._tick_limit, info

    def _repeat_ticks(self, action: Any) -> tuple[Any, float, Any, Any, Any]:
        total = 0.0
        for _ in range(self._repeat):
            # A copy each time, or an env that scales its action in place would compound it.
            observation, reward, terminated, truncated, info = self._tick(_copied(action))
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def info_numbers(info: Any, prefix: str = "") -> dict[str, float]:
    """The finite numbers in an `info`, nested keys joined with dots."""
    numbers: dict[str, float] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping) and key != HINDSIGHT:
            numbers.update(info_numbers(value, f"{prefix}{key}."))
        elif _is_number(value) and key != "TimeLimit.truncated":
            number = float(value.item() if hasattr(value, "item") else value)
            if math.isfinite(number):
                numbers[f"{prefix}{key}"[:_LONGEST_INFO_KEY]] = number
    return numbers


def final_info(info: Any) -> dict[str, Any]:
    """All of an episode's last `info` that leaves the env's process."""
    numbers: dict[str, Any] = info_numbers(info) if info else {}
    if isinstance(info, dict) and HINDSIGHT in info:
        numbers[HINDSIGHT] = info[HINDSIGHT]
    return numbers


def close_env(env: Any) -> None:
    """Whatever it raises must not hide the run's result, or keep other envs open."""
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
    """None if neither it nor what it wraps has one."""
    while env is not None and not callable(getattr(env, name, None)):
        env = getattr(env, "env", None)
    return getattr(env, name, None)


def find_attribute(env: Any, name: str) -> Any:
    """Look through wrappers, which since Gymnasium 1.0 do not forward attributes."""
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
    except (TypeError, ValueError):  # Compiled code need not have a signature: assume anything.
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def takes_a_seed(env: Any) -> bool:
    parameters = parameters_of(env.reset)
    if "seed" in parameters or not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return "seed" in parameters
    # An old wrapper passes any keyword down, to an env that may take none.
    inner = getattr(env, "env", None)
    return takes_a_seed(inner) if hasattr(inner, "reset") else True


def _from_old_step(result: Any) -> tuple[Any, Any, bool, bool, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 4:
        found = f"{len(result)} values" if isinstance(result, tuple) else f"{result!r:.80}"
        raise EnvError(
            f"step() returned {found}. Return (observation, reward, terminated, truncated, info)."
        ) from None
    observation, reward, done, info = result
    done = as_flag(done)
    truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
    return observation, reward, done and not truncated, truncated, info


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


def _is_number(value: Any) -> bool:
    if isinstance(getattr(value, "dtype", None), np.dtype):  # NumPy's arrays, JAX's and CuPy's.
        return bool(getattr(value, "size", 0) == 1 and value.dtype.kind in "biuf")
    if hasattr(value, "numel"):  # A tensor.
        return bool(value.numel() == 1 and not value.is_complex())
    return isinstance(value, (int, float))


def _copied(action: Any) -> Any:
    if isinstance(action, dict):
        return {key: _copied(value) for key, value in action.items()}
    if isinstance(action, tuple):
        return tuple(map(_copied, action))
    return action.copy() if isinstance(action, np.ndarray) else action
