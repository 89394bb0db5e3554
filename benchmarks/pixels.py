"""Learning from pixels with the defaults: `python -m benchmarks.pixels [ROW...]`.

A row that ends in a number is one seed. The races against other libraries are in `peers`.
"""

from functools import partial

from benchmarks import pixel_trials as trials
from benchmarks.harness import (
    alternating,
    main,
    matrix_rate_share,
    one_run,
    rate,
    spread,
    trial,
)
from benchmarks.limit_trials import matrix_multiply
from outpace.utils.machine import usable_cores

SEEDS = 3


def to_the_goal(task: str, seed: int) -> dict:
    return one_run(trial(trials.to_the_goal, task=task, seed=seed))


def update(cnn: str) -> dict:
    runs = alternating(
        5,
        update=partial(trial, trials.update, cnn=cnn, seconds=1.5),
        multiply=partial(trial, matrix_multiply, threads=usable_cores(), seconds=1.5),
    )
    figures = {"samples/s": spread(map(rate, runs["update"]))}
    figures["share of the matrix rate"] = matrix_rate_share(runs["update"], runs["multiply"])
    return {"figures": figures, "runs": runs}


ROWS = {f"update-{cnn}": partial(update, cnn) for cnn in ("small", "large")}
ROWS |= {f"{t}-{s}": partial(to_the_goal, t, s) for s in range(SEEDS) for t in trials.TASKS}

if __name__ == "__main__":
    main(ROWS, "pixels", __doc__)
