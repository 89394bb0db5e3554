"""Training in one process, beside Stable-Baselines3: `python -m benchmarks.speed [ROW...]`."""

from functools import partial

from benchmarks import trials
from benchmarks.harness import alternating, main, sb3_at_its_best, spread, time_ratio, trial
from benchmarks.launch import launch

SEEDS = range(5)


def cartpole() -> dict:
    runs = alternating(
        len(SEEDS),
        native=partial(trial, trials.outpace_cartpole, native=True),
        sb3=sb3_at_its_best(trials.sb3_cartpole, 5120),
        python=partial(trial, trials.outpace_cartpole, native=False),
    )
    figures = {
        f"times sooner, {side} env": time_ratio(runs["sb3"], runs[side])
        for side in ("python", "native")
    }
    for side, results in runs.items():
        for key in ("seconds", "steps", "return"):
            figures[f"{side} {key}"] = spread(run[key] for run in results)
    return {"figures": figures, "runs": runs}


def bandit(bounds: list[float] | None, steps: int) -> dict:
    runs = [trial(trials.outpace_bandit, seed=seed, steps=steps, bounds=bounds) for seed in SEEDS]
    figures = {key: spread(run[key] for run in runs) for key in ("share", "seconds")}
    return {"figures": figures, "runs": runs}


def launching() -> dict:
    launch("outpace"), launch("sb3")  # Warm the caches of both.
    runs = alternating(
        len(SEEDS),
        warm=lambda seed: launch("outpace"),
        sb3=lambda seed: launch("sb3"),
        cold=lambda seed: launch("outpace", cold=True),
    )
    figures = {"share of SB3's time, warm": time_ratio(runs["warm"], runs["sb3"])}
    for side, results in runs.items():
        for key in ("seconds", "megabytes"):
            figures[f"{side} {key}"] = spread(run[key] for run in results)
    return {"figures": figures, "runs": runs}


def goal(workload: str, steps: int) -> dict:
    run = trial(trials.outpace_goal, seed=0, workload=workload, steps=steps)
    return {"figures": {key: spread([value]) for key, value in run.items()}, "runs": [run]}


ROWS = {
    "cartpole": cartpole,
    "bandit": partial(bandit, [0, 1], 25_000),
    "bandit-1-3": partial(bandit, [1, 3], 25_000),
    "bandit-50-10": partial(bandit, [-50, 10], 25_000),
    "bandit-interior": partial(bandit, None, 15_000),
    "launch": launching,
    "goal-target": partial(goal, "target", 100_000),
    "goal-arena": partial(goal, "arena", 100_000),
}


if __name__ == "__main__":
    main(ROWS, "speed", __doc__)
