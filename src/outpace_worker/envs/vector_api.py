"""Read the conventions of a vector env, which differ between versions of Gymnasium and gym."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from outpace_worker.envs.compat import method_of, unwrapped
from outpace_worker.envs.masks import MASK_METHOD

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
# The info keys of the final observation in Gymnasium 1.1 and later, in Gymnasium 0.29, and in gym.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SYNC_VECTOR_ENV = "gymnasium.vector.sync_vector_env.SyncVectorEnv"


def is_bare_sync_vector(env: Any) -> bool:
    """Return whether this is Gymnasium's `SyncVectorEnv`, with no wrapper or subclass."""
    return f"{type(env).__module__}.{type(env).__name__}" == _SYNC_VECTOR_ENV


def autoreset_mode(env: Any) -> str | None:
    """Return the mode that the env declares, or None."""
    # Read the attribute first: vector envs of one class can share, and overwrite, one `metadata`.
    mode = getattr(unwrapped(env), "autoreset_mode", None)
    mode = mode or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    return str(getattr(mode, "value", mode)) if mode else None


def supports_reset_mask(env: Any) -> bool:
    """Gymnasium added `reset_mask` in the same release as `autoreset_mode`."""
    return bool(_builtin_class(env)) and hasattr(unwrapped(env), "autoreset_mode")


def mask_method(env: Any) -> Any:
    """Return a function that gives the action mask of every instance, or None."""
    base, builtin = unwrapped(env), _builtin_class(env)
    if method_of(env, MASK_METHOD) or builtin is None:
        return method_of(env, MASK_METHOD)
    if hasattr(base, "envs"):
        methods = [method_of(instance, MASK_METHOD) for instance in base.envs]
        return (lambda: [method() for method in methods]) if all(methods) else None
    # Before Gymnasium 1.0, asking for a missing attribute ends the env's process.
    library = sys.modules[builtin.__module__.partition(".")[0]]
    if hasattr(library.Env, "has_wrapper_attr") and all(base.call("has_wrapper_attr", MASK_METHOD)):
        return partial(base.call, MASK_METHOD)
    return None


def instance_info(info: Any, instance: int) -> dict[Any, Any]:
    """Return one instance's part of a batched info. `_key` marks the instances that have `key`."""
    if not isinstance(info, Mapping):
        return dict(info[instance]) if info else {}
    part = {}
    for key, value in info.items():
        present = info.get(f"_{key}")
        if str(key).startswith("_") or (present is not None and not present[instance]):
            continue
        if isinstance(value, Mapping):
            part[key] = instance_info(value, instance)
        elif isinstance(value, (list, tuple)) or np.ndim(value):
            part[key] = value[instance]
    return part


def _builtin_class(env: Any) -> type | None:
    """Return the sync or async vector class of Gymnasium or gym that the env derives from."""
    for cls in type(unwrapped(env)).__mro__:
        is_builtin = cls.__module__.startswith(("gym.", "gymnasium."))
        if is_builtin and cls.__name__ in ("SyncVectorEnv", "AsyncVectorEnv"):
            return cls
    return None
