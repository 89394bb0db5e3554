"""Speed against each ceiling, and at ten times the size: `python -m benchmarks.limits [ROW...]`."""

from functools import partial

from benchmarks import limit_trials as trials
from benchmarks.harness import alternating, main, rate, rate_ratio, spread, trial
from benchmarks.workloads import WORKLOADS
from outpace.utils.machine import usable_cores

_TENFOLD = {
    "envs": ({"envs": 16}, {"envs": 160}),
    "steps": ({"steps": 102_400}, {"steps": 1_024_000}),
    "pixels": ({"side": 84}, {"side": 266}),
}


def update(threads: int) -> dict:
    runs = alternating(
        5,
        update=partial(trial, trials.update, threads=threads, seconds=1),
        multiply=partial(trial, trials.matrix_multiply, threads=threads, seconds=1.5),
    )
    figures = {"share of the multiply rate": rate_ratio(runs["update"], runs["multiply"])}
    for side, results in runs.items():
        figures[f"{side} GFLOP/s"] = spread(rate(run) / 1e9 for run in results)
    return {"figures": figures, "runs": runs}


def share_of_ceiling(workload: str) -> dict:
    runs = alternating(
        3,
        training=partial(trial, trials.training, workload=workload),
        ceiling=partial(trial, trials.ceiling, workload=workload),
    )
    figures = {"share of the ceiling": rate_ratio(runs["training"], runs["ceiling"])}
    for side, results in runs.items():
        figures[f"{side} steps/s"] = spread(map(rate, results))
    for phase in runs["training"][0]["shares"]:
        figures[f"time in {phase}"] = spread(run["shares"][phase] for run in runs["training"])
    return {"figures": figures, "runs": runs}


def tenfold(what: str) -> dict:
    small, large = (partial(trial, trials.sized, **size) for size in _TENFOLD[what])
    runs = alternating(3, small=small, large=large)
    pairs = list(zip(runs["large"], runs["small"], strict=True))
    figures = {
        f"times the {cost}": spread(large[cost] / small[cost] for large, small in pairs)
        for cost in ("seconds", "megabytes")
    }
    return {"figures": figures, "runs": runs}


ROWS = {
    "update-one-core": partial(update, 1),
    "update-two-cores": partial(update, min(2, usable_cores())),
    **{workload: partial(share_of_ceiling, workload) for workload in WORKLOADS},
    **{f"tenfold-{what}": partial(tenfold, what) for what in _TENFOLD},
}

if __name__ == "__main__":
    main(ROWS, "limits", __doc__)
