"""`outpace tune` from a learning rate that is 10x off: `python -m benchmarks.tuning [ROW...]`."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

from benchmarks import trials
from benchmarks.harness import alternating, main, spread, trial

# The env, its target, and our default learning rate for it.
TASKS = {"cartpole": ("CartPole-v1", 475, 1e-3), "pendulum": ("Pendulum-v1", -200, 5e-4)}
SEEDS = 10  # Seeds 0 to 9. A study draws its own from a billion.
MAX_STEPS = 1_000_000


def tune_and_compare(task: str, factor: float) -> dict:
    env, goal, default = TASKS[task]
    start = {"learning_rate": default * factor}
    options = f"--time=5m --until-return={goal} --set=learning_rate={default * factor} --json"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "outpace", "tune", env, f"--out={folder}"]
        study = json.loads(subprocess.check_output([*command, *options.split()]))
    assert not {each["seed"] for each in study["trials"]} & set(range(SEEDS))
    compared = compare_with_defaults(env, goal, tuned=study["settings"], start=start)
    compared["figures"]["trials"] = spread([len(study["trials"])])
    kept = {"settings": study["settings"], "verdict": study["verdict"]}
    return compared | kept | {"winner": study["winner"]["role"]}


def compare_with_defaults(env: str, goal: float, **sides: dict) -> dict:
    timed = partial(trial, trials.outpace_settings, env=env, goal=goal, steps=MAX_STEPS)
    sides = {"defaults": {}} | sides
    runs = alternating(SEEDS, **{name: partial(timed, settings=s) for name, s in sides.items()})
    default_seconds = median(run["seconds"] for run in runs["defaults"])
    figures = {}
    for name, side in runs.items():
        figures[f"{name}, seconds"] = spread(run["seconds"] for run in side)
        figures[f"{name} over defaults"] = spread(run["seconds"] / default_seconds for run in side)
        figures[f"{name}, seeds that fell short"] = spread([sum(r["return"] < goal for r in side)])
    return {"figures": figures, "runs": runs}


ROWS = {
    f"{task}-{name}": partial(tune_and_compare, task, factor)
    for task in TASKS
    for name, factor in (("low", 0.1), ("high", 10))
}

if __name__ == "__main__":
    main(ROWS, "tuning", __doc__)
