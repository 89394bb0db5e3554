"""Training beside four busy processes, as a share of its speed alone: `python -m benchmarks.busy`.

The busy processes start either before the run or after its planning. On two cores, a fair share
for one thread is a fifth of the machine.
"""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import alternating, main, rate, rate_ratio, spread, trial
from benchmarks.trials import train
from benchmarks.workloads import WORKLOADS

_BUSY_PROCESSES, _ROUNDS, _SECONDS = 4, 2, 4
_TORCH = {"cnn": "nature", "rollout_steps": 128}
CASES = {
    "torch-cnn": ("arena", _TORCH),
    "torch-cnn-inline": ("arena", _TORCH | {"plan": "inline"}),
    "torch-cnn-central": ("arena", _TORCH | {"plan": "central"}),
    "torch-cnn-actors": ("arena", _TORCH | {"plan": "actors"}),
    "compiled-cnn": ("arena", {}),
    "mlp": ("cartpole", {}),
    "mlp-central": ("cartpole", {"plan": "central", "workers": 1, "overlap": False}),
    "sac": ("target", {"algo": "sac", "learning_starts": 256}),
}


def training(case: str, load: str, seed: int) -> dict:
    """The steps and seconds after the first update."""
    workload, settings = CASES[case]
    updates = []

    def start_load() -> None:
        for _ in range(_BUSY_PROCESSES):
            busy = subprocess.Popen([sys.executable, "-c", "while 1: pass"])
            stack.enter_context(busy)
            stack.callback(busy.kill)

    def on_update(update) -> None:
        updates.append((update.steps, update.metrics["seconds"]))
        if load == "after" and len(updates) == 1:
            start_load()
        if len(updates) > 2 and updates[-1][1] - updates[0][1] > _SECONDS:
            update.stop()

    with ExitStack() as stack:
        if load == "before":
            start_load()
        run, _ = train(
            WORKLOADS[workload].make, seed=seed, time="5m", callback=on_update, **settings
        )
    steps, seconds = (last - first for last, first in zip(updates[-1], updates[0], strict=True))
    return {"steps": steps, "seconds": seconds, "plan": run.plan["kind"]}


def shares(case: str) -> dict:
    loads = ("none", "before", "after")
    runs = alternating(_ROUNDS, **{k: partial(trial, training, case=case, load=k) for k in loads})
    figures = {f"share, load {k}": rate_ratio(runs[k], runs["none"]) for k in loads[1:]}
    return {"figures": {"steps/s alone": spread(map(rate, runs["none"])), **figures}, "runs": runs}


if __name__ == "__main__":
    main({case: partial(shares, case) for case in CASES}, "busy", __doc__)
