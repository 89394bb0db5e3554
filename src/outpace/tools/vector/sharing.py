"""Test whether a vector env's copies can share a worker."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from itertools import count
from typing import Any

from outpace_worker.checks.shared_state import Steps
from outpace_worker.envs.compat import close_env


def random_play(make: Callable[[int], Any], number: int) -> Steps:
    """A `Play` for Gymnasium envs with any spaces."""
    with ExitStack() as stack:
        stack.callback(close_env, env := make(number))
        actions, must_reset = deepcopy(env.action_space), True
        actions.seed(number)
        for step in count():
            try:
                if must_reset:
                    seen, must_reset = (env.reset(seed=2 * step + number)[0],), False
                else:
                    seen = env.step(actions.sample())[:4]
                    must_reset = bool(seen[2] or seen[3])
                result: Any = zlib.crc32(pickle.dumps(seen))
            except Exception as error:  # If it also fails when alone, the other is not the cause.
                if step <= 1:  # But plays of nothing but errors would show nothing.
                    raise
                result, must_reset = type(error), True
            yield result, must_reset
