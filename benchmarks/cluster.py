"""Training on Ray: `python -m benchmarks.cluster [ROW...]`.

RLlib needs an interpreter of its own: `.ci/clients DIR rllib`, and OUTPACE_CLIENTS=DIR.
"""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

from benchmarks import cluster_trials as trials
from benchmarks.harness import alternating, main, rate, rate_ratio, spread, trial

NODES, SECONDS = 4, 40
RUNNERS = (4, 16, 32)  # RLlib gets whichever number a short trial finds fastest.


def rllib(seed: int, runners: int, seconds: float) -> dict:
    python = Path(os.environ["OUTPACE_CLIENTS"], "rllib/bin/python")
    arguments = map(str, (seed, runners, NODES * trials.ENVS_PER_NODE, seconds))
    command = [python, "-m", "benchmarks.scripts.rllib_impala", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def straggler() -> dict:
    rates_by_runners = {runners: rate(rllib(0, runners, SECONDS / 2)) for runners in RUNNERS}
    ours = partial(trial, trials.straggler, seconds=SECONDS)
    runs = alternating(
        3,
        one=partial(ours, nodes=1, algo="impala"),
        four=partial(ours, nodes=NODES, algo="impala"),
        ppo=partial(ours, nodes=NODES, algo="ppo"),
        ceiling=partial(trial, trials.ceiling, nodes=NODES, seconds=SECONDS),
        rllib=partial(
            rllib, runners=max(rates_by_runners, key=rates_by_runners.__getitem__), seconds=SECONDS
        ),
    )
    figures = {f"{side}, steps/s": spread(map(rate, each)) for side, each in runs.items()}
    for side in ("one", "ceiling", "rllib"):
        figures[f"four over {side}"] = rate_ratio(runs["four"], runs[side])
    figures["ppo over ceiling"] = rate_ratio(runs["ppo"], runs["ceiling"])
    figures["four, return"] = spread(run["return"] for run in runs["four"])
    return {"figures": figures, "runs": runs, "rllib_by_runners": rates_by_runners}


def costs(workload: str, algo: str) -> dict:
    run = partial(trial, trials.costs, workload=workload, algo=algo, seconds=15)
    runs = [run(seed=seed) for seed in range(3)]
    return {"figures": {key: spread(run[key] for run in runs) for key in runs[0]}, "runs": runs}


ROWS = {"straggler": straggler} | {
    f"{algo}-{network}": partial(costs, workload, algo)
    for network, workload in (("mlp", "target"), ("cnn", "arena"))
    for algo in ("ppo", "impala")
}

if __name__ == "__main__":
    main(ROWS, "cluster", __doc__)
