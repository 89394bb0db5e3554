"""Returns that the suite does not cover: `python -m benchmarks.returns [ROW...]`."""

from functools import partial

from benchmarks import return_trials as trials
from benchmarks.harness import alternating, main, sb3_at_its_best, spread, trial

# By row: the env, the algorithm, the steps and the number of seeds.
RUNS = {
    "ppo-breakout": ("breakout", "ppo", 250_000, 3),
    "impala-cartpole": ("CartPole-v1", "impala", 500_000, 3),
    "impala-bandit": ("bandit", "impala", 200_000, 3),
    "sac-cheetah": ("HalfCheetah-v5", "sac", 30_000, 3),
    "rainbow-cartpole": ("CartPole-v1", "rainbow", 100_000, 3),
    "rainbow-acrobot": ("Acrobot-v1", "rainbow", 100_000, 3),
    "rainbow-breakout": ("breakout", "rainbow", 250_000, 3),
}


def summarise(runs: list[dict]) -> dict:
    return {"figures": {key: spread(run[key] for run in runs) for key in runs[0]}, "runs": runs}


def final_returns(env: str, algo: str, steps: int, seeds: int) -> dict:
    run = partial(trial, trials.outpace_return, env=env, algo=algo, steps=steps)
    return summarise([run(seed=seed) for seed in range(seeds)])


def pendulum() -> dict:
    runs = alternating(
        3,
        outpace=partial(trial, trials.outpace_pendulum),
        sb3=sb3_at_its_best(trials.sb3_pendulum, 400),
    )
    pairs = zip(runs["sb3"], runs["outpace"], strict=True)
    figures = {"times sooner": spread(a["seconds"] / b["seconds"] for a, b in pairs)}
    for side, results in runs.items():
        figures |= {f"{side} {key}": value for key, value in summarise(results)["figures"].items()}
    return {"figures": figures, "runs": runs}


ROWS = {row: partial(final_returns, *run) for row, run in RUNS.items()} | {
    "sac-pendulum": pendulum,
    "sb3-cheetah": lambda: summarise([trial(trials.sb3_cheetah, seed=0)]),
}

if __name__ == "__main__":
    main(ROWS, "returns", __doc__)
