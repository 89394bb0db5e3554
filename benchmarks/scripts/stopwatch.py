"""The scripts' own timing of the main thread's wall time, and their command-line options.

- env: the whole step of an env or an in-process vector env, less resets and rendering inside it.
- render: drawing and showing, a frame cap included.
- inference: from the raw observation to the action, conversions included.
- learning: the whole update, advantages included.
- ipc: sending to worker processes and waiting on them.

An evaluation's steps and forward passes count as env and inference, but not as training steps.
"""

import argparse
import functools
import json
from pathlib import Path
from time import perf_counter, process_time

PARTS = ("env", "reset", "render", "inference", "learning", "ipc", "other")

_seconds = dict.fromkeys(PARTS, 0.0)
_stack = ["other"]
_since = None  # Until the first step, which starts the clock.


def _add_elapsed_time():
    global _since
    if _since is not None:
        now = perf_counter()
        _seconds[_stack[-1]] += now - _since
        _since = now


class Part:
    """Time inside `with part:` counts for that part, except in nested parts. Main thread only."""

    def __init__(self, name):
        self.name = name

    def __enter__(self):
        global _since
        if _since is None and self.name in ("env", "ipc"):
            _since = perf_counter()
        _add_elapsed_time()
        _stack.append(self.name)

    def __exit__(self, *error):
        _add_elapsed_time()
        _stack.pop()

    def wrap(self, owner, attribute, then=None):
        """Time a library's function. What follows each call goes to `then`, if that is given."""
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def timed(*args, **kwargs):
            with self:
                result = original(*args, **kwargs)
            if then is not None:
                _stack[-1] = then.name
            return result

        setattr(owner, attribute, timed)


env, reset, render, inference, learning, ipc, other = map(Part, PARTS)


def options(steps, cured_steps):
    parser = argparse.ArgumentParser()
    parser.add_argument("--cured", action="store_true", help="run with the fix")
    parser.add_argument("--steps", type=int, help="train for about this many steps")
    parser.add_argument("--truth", type=Path, help="write steps, seconds and shares to this file")
    chosen = parser.parse_args()
    if chosen.steps is None:
        chosen.steps = cured_steps if chosen.cured else steps
    return chosen


def finish(steps, truth):
    """Report the timings. Call this as training ends, before anything is closed."""
    _add_elapsed_time()
    seconds = sum(_seconds.values())
    print(f"{steps} steps in {seconds:.2f} s")
    if truth is not None:
        shares = {part: spent / seconds for part, spent in _seconds.items()}
        truth.write_text(json.dumps({"steps": steps, "seconds": seconds, "shares": shares}))


def run_when_signalled(work, steps):
    """Print `ready`, wait for a line of input, then run `work` and print its CPU time."""
    print("ready", flush=True)
    input()
    began = process_time()  # This counts all threads, including the profiler's.
    work(steps)
    print(json.dumps({"steps": steps, "cpu": process_time() - began}), flush=True)
