"""Learning from pixels with the defaults: `python -m benchmarks.pixels [ROW...]`.

A row that ends in a number is one seed. The races against other libraries are in `peers`.
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import pixel_trials as trials
from benchmarks.harness import (
    alternating,
    main,
    matrix_rate_share,
    one_run,
    rate,
    source_of,
    spread,
    trial,
)
from benchmarks.limit_trials import matrix_multiply
from benchmarks.suite_report import RELEASE
from outpace.utils.machine import usable_cores

SEEDS = 3


def to_the_goal(task: str, seed: int) -> dict:
    return one_run(trial(trials.to_the_goal, task=task, seed=seed))


def release_on_camera(seed: int) -> dict:
    """Only its steps are compared. It is given the time that it needs."""
    with tempfile.TemporaryDirectory() as folder:
        source = source_of(RELEASE, Path(folder))
        return one_run(trial(trials.to_the_goal, source, task="camera", seed=seed, time="20m"))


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
ROWS |= {f"release-camera-{seed}": partial(release_on_camera, seed) for seed in range(SEEDS)}

if __name__ == "__main__":
    main(ROWS, "pixels", __doc__)
