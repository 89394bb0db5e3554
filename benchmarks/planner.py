"""The planner's choice against a grid of plans: `python -m benchmarks.planner [ROW...]`."""

from functools import partial
from importlib import import_module

from benchmarks import planner_trials as trials
from benchmarks.harness import alternating, main, rate, rate_ratio, spread, trial
from outpace.utils.machine import usable_cores

ROUNDS = 5
_CORES = usable_cores()


def plan(kind: str, envs: int, workers: int | None = None, **more) -> dict:
    return {"plan": kind, "envs": envs, "workers": workers and min(workers, envs), **more}


_FOR_A_COMPUTING_ENV = [
    plan("inline", 8),
    plan("inline", 8, overlap=True),
    plan("inline", 16),
    plan("central", 4 * _CORES, _CORES),
    plan("actors", 8, _CORES // 2),
    plan("actors", max(8, 2 * _CORES), _CORES),
]
_FOR_PIXELS = [
    plan("inline", 1),
    plan("inline", 8),
    plan("inline", 8, overlap=True),
    plan("central", _CORES, _CORES),
    plan("central", max(8, _CORES), max(8, _CORES), overlap=_CORES > 2),
    plan("actors", max(8, _CORES), _CORES),
]
# For each workload: the seconds of a run, the settings that a user must give, and the grid.
GRIDS = {
    "cartpole": (4, {}, _FOR_A_COMPUTING_ENV),
    "cheetah": (5, {}, _FOR_A_COMPUTING_ENV),
    "arena": (8, {}, _FOR_PIXELS),
    "doom": (8, {}, _FOR_PIXELS),
    "straggler": (
        6,
        {"envs": 16},
        [
            plan("inline", 16),
            plan("central", 16, 16),
            plan("central", 16, 2),
            plan("central", 16, 4, env_threads=False),
            plan("actors", 16, 2),
            plan("actors", 16, 16),
        ],
    ),
    "camera": (
        12,
        {},
        [
            plan(kind, 1, workers, overlap=overlap)
            for kind, workers in (("inline", None), ("central", 1), ("actors", 1))
            for overlap in (False, True)
        ],
    ),
}


def against_a_grid(workload: str) -> dict:
    """Find the grid's fastest plan, then measure it again so that a lucky run does not count."""
    seconds, given, grid = GRIDS[workload]
    # An off-policy learner fills whatever time a plan leaves, so its steps/s would not rank plans.
    timed = partial(trial, trials.timed, workload=workload, seconds=seconds, algo="ppo")
    first = timed(seed=0, **given)
    learning = first["learning"]  # So that every plan does the same work.
    if import_module("torch").cuda.is_available():
        other = "cuda" if first["plan"]["device"] == "cpu" else "cpu"
        grid = [*grid, grid[1] | {"device": other}, grid[4] | {"device": other}]
    grid_runs = [timed(seed=0, **learning, **settings) | {"given": settings} for settings in grid]
    winner = max(grid_runs, key=rate)["given"]
    runs = alternating(
        ROUNDS, chosen=partial(timed, **given), winner=partial(timed, **learning, **winner)
    )
    chosen = runs["chosen"]
    figures = {
        "chosen / winner": rate_ratio(chosen, runs["winner"]),
        "predicted / measured": spread(run["predicted"] / rate(run) for run in chosen),
        "chosen steps/s": spread(map(rate, chosen)),
        "grid steps/s": spread(map(rate, grid_runs)),
        "measuring seconds": spread(run["measuring"] for run in chosen),
    }
    return {"figures": figures, "runs": runs | {"grid": grid_runs}}


ROWS = {workload: partial(against_a_grid, workload) for workload in GRIDS}

if __name__ == "__main__":
    main(ROWS, "planner", __doc__)
