"""The trials of `benchmarks.watching`. They measure capture's CPU time from outside it."""

import contextlib
import functools
import json
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import outpace
from benchmarks.trials import metrics_rows
from benchmarks.workloads import WORKLOADS
from outpace_worker.capture.hook import CaptureHook

# The plans are fixed, so that the planner cannot make two trials differ.
PLANS = {
    "arena": {"plan": "inline", "envs": 8, "overlap": True},
    "cartpole": {"plan": "actors", "envs": 8, "workers": 1},
    "camera": {"plan": "central", "envs": 1, "overlap": True},
}
CAPTURE_THREADS = ("outpace-capture", "outpace-viewer")
_WARM_UP_SECONDS = 2.5  # The server is still loading its modules.


@functools.cache
def _meter(folder: str) -> None:
    """Keep writing this process's CPU time, and the part of it that goes to capture."""
    in_steps = [0.0]

    def timed(method):
        def call(*args):
            began = time.thread_time()
            try:
                return method(*args)
            finally:
                in_steps[0] += time.thread_time() - began

        return call

    def keep_writing():
        path = Path(folder, f"{os.getpid()}.partial")
        while True:
            threads = [thread for thread in threading.enumerate() if thread.name in CAPTURE_THREADS]
            clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
            capture = in_steps[0] + sum(map(time.clock_gettime, clocks))
            path.write_text(json.dumps({"capture": capture, "all": time.process_time()}))
            path.replace(path.with_suffix(".meter"))
            time.sleep(0.25)

    for method in (
        CaptureHook.before,
        CaptureHook.after,
        CaptureHook.render_ahead,
        CaptureHook.render_final_state,
    ):
        setattr(CaptureHook, method.__name__, timed(method))
    threading.Thread(target=keep_writing, daemon=True).start()


def metered_env(workload: str, folder: str):
    _meter(folder)
    return WORKLOADS[workload].make()


def metered(workload: str, seed: int, folder: str) -> None:
    _meter(folder)
    env, out = functools.partial(metered_env, workload, folder), Path(folder, "run")
    with contextlib.suppress(KeyboardInterrupt):
        outpace.train(env, time="10m", seed=seed, out=out, watch=True, **PLANS[workload])


def unviewed(workload: str, is_watchable: bool, seed: int) -> dict:
    """Train with the server up and no viewer, or with capture removed altogether."""
    from outpace.collect.host import CollectorConfig
    from outpace.training import session

    def without_frame_queue(**options):
        return CollectorConfig(**options | {"frame_queue": None})

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if not is_watchable:
            stack.enter_context(mock.patch.object(session, "CollectorConfig", without_frame_queue))
            stack.enter_context(mock.patch.object(session, "capturing"))
        settings = PLANS[workload] | {"time": "7s", "seed": seed, "watch": is_watchable}
        if workload == "camera":  # The default rollout would give too few updates to time.
            settings["rollout_steps"] = 48
        outpace.train(WORKLOADS[workload].make, out=folder, quiet=True, **settings)
        rows = metrics_rows(folder)[:-1]  # The last rollout is cut short.
    first = next(row for row in rows if float(row["seconds"]) > _WARM_UP_SECONDS)
    return {key: float(rows[-1][key]) - float(first[key]) for key in ("steps", "seconds")}


def finished(steps: str, out: str) -> dict:
    return {"steps": outpace.train("CartPole-v1", steps=steps, seed=0, out=out, quiet=True).steps}
