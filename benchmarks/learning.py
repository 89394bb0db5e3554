"""Return against steps under each plan: `python -m benchmarks.learning [ROW...]`."""

import tempfile
from functools import partial

import numpy as np

import outpace
from benchmarks.harness import main, spread
from benchmarks.trials import metrics_rows

SEEDS = {"CartPole-v1": 3, "Hopper-v5": 6}  # Hopper's seeds vary much more.
STEPS = 300_000
STORED_STEPS = range(10_000, STEPS + 1, 10_000)
SHOWN_STEPS = (20_000, 50_000, 100_000, 200_000, 300_000)


def curve(env: str, plan: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        outpace.train(env, plan=plan, seed=seed, steps=STEPS, out=folder, quiet=True)
        rows = [row for row in metrics_rows(folder) if row["mean_return"]]
    steps, returns, lags = (
        [float(row[key]) for row in rows] for key in ("steps", "mean_return", "policy_lag")
    )
    stored = np.interp(STORED_STEPS, steps, returns).round(1).tolist()
    return {"returns": stored, "policy_lag": round(float(np.mean(lags)), 2)}


def curves(env: str, plan: str) -> dict:
    runs = [curve(env, plan, seed) for seed in range(SEEDS[env])]
    figures = {
        f"return at {steps:,}": spread(run["returns"][STORED_STEPS.index(steps)] for run in runs)
        for steps in SHOWN_STEPS
    }
    figures["policy lag"] = spread(run["policy_lag"] for run in runs)
    return {"figures": figures, "runs": runs}


ROWS = {
    f"{name}-{plan}": partial(curves, env, plan)
    for name, env in (("cartpole", "CartPole-v1"), ("hopper", "Hopper-v5"))
    for plan in ("inline", "central", "actors")
}

if __name__ == "__main__":
    main(ROWS, "learning", __doc__)
