"""Learning from expensive steps: `python -m benchmarks.expensive [ROW...]`.

A row that ends in a number is one seed. All rows together take about five hours.
"""

import math
from functools import partial
from statistics import median

from benchmarks import expensive_trials as trials
from benchmarks.harness import (
    alternating,
    main,
    matrix_rate_share,
    one_run,
    rate,
    rate_ratio,
    spread,
    trial,
)
from benchmarks.limit_trials import matrix_multiply
from benchmarks.peers.environments import python_of
from outpace.utils.machine import usable_cores

WAIT, SEEDS = 0.01, 3
# By task: the env, the steps and the target.
TASKS = {
    "acrobot": ("Acrobot-v1", 10_000, -100),
    "lunar": ("LunarLander-v3", 30_000, 200),
    "hopper": ("Hopper-v5", 50_000, 2750),
    "walker": ("Walker2d-v5", 50_000, 2900),
    "cheetah": ("HalfCheetah-v5", 50_000, 6750),
    "ant": ("Ant-v5", 50_000, 1500),
}
PEERS, PEER_TASKS = ("sb3", "crossq"), ("hopper", "walker")
WAITS_IN_MS = (0.02, 0.2, 2, 20)
_AUTO_ENV, _AUTO_GOAL = "Pendulum-v1", -200
_AUTO_STEPS, _AUTO_SECONDS = 200_000, 150  # A run that is not there by then is cut off.


def default_command(task: str, seed: int) -> dict:
    env, steps, _ = TASKS[task]
    return one_run(trial(trials.outpace_run, seed=seed, env=env, wait=WAIT, steps=steps))


def peer(name: str, task: str) -> dict:
    env, steps, _ = TASKS[task]
    arguments = {"seed": 0, "peer": name, "env": env, "steps": steps}
    return one_run(trial(trials.peer_run, python=python_of("sbx"), **arguments))


def race(results: dict, task: str) -> dict:
    """Each side's seconds to the training return that the better peer ends with."""

    def curve(row: str, wait: float = 0.0) -> list[tuple[float, float]]:
        points = (
            map(float, point.split(",")) for point in results[row]["runs"][0]["curve"].split()
        )
        return [(seconds + wait * steps, mean) for seconds, steps, mean in points]

    peers = {name: curve(f"{name}-{task}-0", WAIT) for name in PEERS}
    better = max(peers, key=lambda name: peers[name][-1][1])
    goal = peers[better][-1][1]

    def seconds(points: list[tuple[float, float]]) -> float:
        return next((seconds for seconds, mean in points if mean >= goal), math.inf)

    ours = [seconds(curve(f"{task}-{seed}")) for seed in range(SEEDS)]
    return {"peer": better, "goal": goal, "peer seconds": seconds(peers[better]), "seconds": ours}


def auto(wait_in_ms: float) -> dict:
    settings = {"env": _AUTO_ENV, "wait": wait_in_ms / 1000, "goal": _AUTO_GOAL}
    settings |= {"steps": _AUTO_STEPS, "time": _AUTO_SECONDS, "lr_schedule": "constant"}
    sides = ("auto", "ppo", "sac")
    runs = alternating(
        SEEDS, **{algo: partial(trial, trials.outpace_run, algo=algo, **settings) for algo in sides}
    )
    seconds = {
        algo: [run["seconds_to_goal"] or run["seconds"] for run in runs[algo]] for algo in sides
    }
    figures = {f"{algo} seconds": spread(seconds[algo]) for algo in sides}
    best = min(median(seconds["ppo"]), median(seconds["sac"]))
    figures["auto / the better"] = spread(each / best for each in seconds["auto"])
    return {"figures": figures, "runs": runs}


def update(width: int) -> dict:
    work = {"hidden": [width, width], "minibatch": 256, "seconds": 3}
    runs = alternating(
        5,
        outpace=partial(trial, trials.outpace_update, **work),
        sbx=partial(trial, trials.sbx_update, python=python_of("sbx"), **work),
        multiply=partial(trial, matrix_multiply, threads=usable_cores(), seconds=1.5),
    )
    figures = {f"{side} steps/s": spread(map(rate, runs[side])) for side in ("outpace", "sbx")}
    figures["outpace / sbx"] = rate_ratio(runs["outpace"], runs["sbx"])
    figures["share of the matrix rate"] = matrix_rate_share(runs["outpace"], runs["multiply"])
    return {"figures": figures, "runs": runs}


ROWS = {f"update-{width}x{width}": partial(update, width) for width in (128, 256)}
ROWS |= {f"{t}-{s}": partial(default_command, t, s) for s in range(SEEDS) for t in TASKS}
ROWS |= {f"auto-{wait:g}ms": partial(auto, wait) for wait in WAITS_IN_MS}
ROWS |= {f"{name}-{task}-0": partial(peer, name, task) for task in PEER_TASKS for name in PEERS}

if __name__ == "__main__":
    main(ROWS, "expensive", __doc__)
