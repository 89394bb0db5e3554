"""Count the env steps in one call of `step`: one for each env instance or agent that acted."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .libraries import LIBRARIES, libraries_of

CountSteps = Callable[[Any, Any], int]  # It takes the env and the result of its `step`.


def step_counter_for(env_class: type) -> CountSteps:
    known = [each for base in env_class.__mro__ for each in libraries_of(str(base.__module__))]
    library_count = next((each.count_steps for each in known if each.count_steps), None)
    skips_autoresets = "Vector" in str(env_class.__mro__) and any(
        library.skips_autoresets and library.modules in sys.modules for library in LIBRARIES
    )
    ended_last_time: dict[int, int] = {}

    def count(env: Any, result: Any) -> int:
        try:
            if library_count:
                return library_count(env)
            if getattr(env.metadata.get("autoreset_mode"), "name", "") != "NEXT_STEP":
                return steps_in_result(env, result)
            resets = ended_last_time.get(id(env), 0)
            ended_last_time[id(env)] = int((result[2] | result[3]).sum())
            return steps_in_result(env, result) - resets
        except Exception:  # Another version of the library may have other attributes.
            return steps_in_result(env, result)

    return count if library_count or skips_autoresets else steps_in_result


def steps_in_result(env: Any, result: Any) -> int:
    """Count the rewards, since a vector env or a multi-agent env returns one for each step."""
    try:
        if type(result) is list and all(isinstance(each, (tuple, list)) for each in result):
            are_transitions = {len(each) for each in result} in ({4}, {5})
            if are_transitions and isinstance(result[0][-1], dict):
                return len(result)
        if not isinstance(result, (tuple, list)) or type(result[2]) is bool:
            return 1
        rewards, dones = result[1], result[2]
        if not getattr(dones, "ndim", 1) or not hasattr(rewards, "__len__"):
            return 1
        return len(rewards) if isinstance(rewards, dict) or len(rewards) == len(dones) else 1
    except Exception:
        return 1
