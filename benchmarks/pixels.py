"""Learning from pixels with the defaults: `python -m benchmarks.pixels [ROW...]`.

A row that ends in a number is one seed. The races against other libraries are in `peers`.
"""

from functools import partial

from benchmarks import pixel_trials as trials
from benchmarks.harness import alternating, main, rate, rate_ratio, spread, trial
from benchmarks.limit_trials import matrix_multiply
from outpace.utils.machine import usable_cores

SEEDS = 3


def to_the_goal(task: str, seed: int) -> dict:
    run = trial(trials.to_the_goal, task=task, seed=seed)
    figures = {key: spread([run[key]]) for key in ("seconds", "steps", "return", "evaluated")}
    return {"figures": figures, "runs": [run]}


def update(cnn: str) -> dict:
    runs = alternating(
        5,
        update=partial(trial, trials.update, cnn=cnn, seconds=1.5),
        multiply=partial(trial, matrix_multiply, threads=usable_cores(), seconds=1.5),
    )
    work_done = [r | {"steps": r["steps"] * r["operations_per_step"]} for r in runs["update"]]
    figures = {"samples/s": spread(map(rate, runs["update"]))}
    figures["share of the matrix rate"] = rate_ratio(work_done, runs["multiply"])
    return {"figures": figures, "runs": runs}


ROWS = {f"update-{cnn}": partial(update, cnn) for cnn in ("small", "large")}
ROWS |= {f"{t}-{s}": partial(to_the_goal, t, s) for s in range(SEEDS) for t in trials.TASKS}

if __name__ == "__main__":
    main(ROWS, "pixels", __doc__)
