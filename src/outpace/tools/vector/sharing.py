"""Random episodes for the test of whether a vector env's instances can share a worker."""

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
    """Step an env with seeded random actions, and yield a checksum of each step."""
    with ExitStack() as stack:
        stack.callback(close_env, env := make(number))
        actions, must_reset = deepcopy(env.action_space), True
        actions.seed(number)
        for step in count():
            try:
                if must_reset:
                    returned, must_reset = (env.reset(seed=2 * step + number)[0],), False
                else:
                    returned = env.step(actions.sample())[:4]
                    must_reset = bool(returned[2] or returned[3])
                result: Any = zlib.crc32(pickle.dumps(returned))
            except Exception as error:
                # An error is a result to compare, unless the env cannot take a single step.
                if step <= 1:
                    raise
                result, must_reset = type(error), True
            yield result, must_reset
