"""How many decisions one call of an env's step made."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .libraries import LIBRARIES, covering

Count = Callable[[Any, Any], int]  # From the env and its step's result.


def count_for(kind: type) -> Count:
    known = [library for base in kind.__mro__ for library in covering(str(base.__module__))]
    own = next((library.decisions for library in known if library.decisions), None)
    skips = any(each.skips_autoresets and each.modules in sys.modules for each in LIBRARIES)
    ended: dict[int, int] = {}

    def count(env: Any, result: Any) -> int:
        try:
            if own:
                return own(env)
            if getattr(env.metadata.get("autoreset_mode"), "name", "") != "NEXT_STEP":
                return in_result(env, result)
            resets, ended[id(env)] = ended.get(id(env), 0), int((result[2] | result[3]).sum())
            return in_result(env, result) - resets
        except Exception:  # Another version of the library.
            return in_result(env, result)

    return count if own or (skips and "Vector" in str(kind.__mro__)) else in_result


def in_result(env: Any, result: Any) -> int:
    """A vector env, or one with many agents, has a reward and an ending for each decision."""
    try:
        if type(result) is list and all(isinstance(each, (tuple, list)) for each in result):
            is_transposed = len({len(each) for each in result}) == 1 and len(result[0]) in (4, 5)
            if is_transposed and isinstance(result[0][-1], dict):
                return len(result)
        if not isinstance(result, (tuple, list)) or type(result[2]) is bool:
            return 1
        rewards, endings = result[1], result[2]
        if not getattr(endings, "ndim", 1) or not hasattr(rewards, "__len__"):
            return 1
        return len(rewards) if isinstance(rewards, dict) or len(rewards) == len(endings) else 1
    except Exception:
        return 1
