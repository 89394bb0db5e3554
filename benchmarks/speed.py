"""Outpace beside Stable-Baselines3: `python -m benchmarks.speed [ROW...]`.

Each row is saved as it finishes. With no ROW it measures those that the results file lacks.
"""

import argparse
import json
import platform
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.launch import launch
from outpace.machine import usable_cores

SEEDS = range(5)
RESULTS = Path(__file__).parent / "results" / "speed.json"
_PACKAGES = ("stable-baselines3", "torch", "gymnasium", "numba", "numpy")


def trial(name: str, **arguments) -> dict:
    command = [sys.executable, "-m", "benchmarks.trials", name, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def alternating(**sides) -> dict[str, list[dict]]:
    """A round for each seed. The order flips, since a shared machine's speed drifts."""
    results = {name: [] for name in sides}
    for seed in SEEDS:
        for name in list(sides)[:: -1 if seed % 2 else 1]:
            results[name].append(sides[name](seed=seed))
    return results


def sb3_at_its_best(name: str, trial_steps: int, **arguments):
    """SB3's trial, with the number of PyTorch threads that a short one finds faster."""

    def seconds(threads: int) -> float:
        return trial(name, seed=0, threads=threads, steps=trial_steps, **arguments)["seconds"]

    threads = min({1, usable_cores()}, key=seconds)
    return lambda seed: trial(name, seed=seed, threads=threads, **arguments) | {"threads": threads}


def spread(values) -> dict[str, float]:
    values = list(values)
    return {"median": median(values), "least": min(values), "most": max(values)}


def time_ratio(tops: list[dict], bottoms: list[dict]) -> dict[str, float]:
    return spread(a["seconds"] / b["seconds"] for a, b in zip(tops, bottoms, strict=True))


def target(envs: int) -> dict:
    runs = alternating(
        outpace=partial(trial, "outpace_target", envs=envs),
        sb3=sb3_at_its_best("sb3_target", 20_480, envs=envs),
    )
    figures = {"times SB3's steps/s": time_ratio(runs["sb3"], runs["outpace"])}
    for side, results in runs.items():
        figures[f"{side} steps/s"] = spread(run["steps"] / run["seconds"] for run in results)
        figures[f"{side} return"] = spread(run["return"] for run in results)
    return {"figures": figures, "runs": runs}


def cartpole() -> dict:
    runs = alternating(
        native=partial(trial, "outpace_cartpole", native=True),
        sb3=sb3_at_its_best("sb3_cartpole", 5120),
        python=partial(trial, "outpace_cartpole", native=False),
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
    runs = [trial("outpace_bandit", seed=seed, steps=steps, bounds=bounds) for seed in SEEDS]
    figures = {key: spread(run[key] for run in runs) for key in ("share", "seconds")}
    return {"figures": figures, "runs": runs}


def launching() -> dict:
    launch("outpace"), launch("sb3")  # Warm the caches of both.
    runs = alternating(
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
    run = trial("outpace_goal", seed=0, workload=workload, steps=steps)
    return {"figures": {key: spread([value]) for key, value in run.items()}, "runs": [run]}


ROWS = {
    "target-1": partial(target, envs=1),
    "target-16": partial(target, envs=16),
    "cartpole": cartpole,
    "bandit": partial(bandit, [0, 1], 25_000),
    "bandit-1-3": partial(bandit, [1, 3], 25_000),
    "bandit-50-10": partial(bandit, [-50, 10], 25_000),
    "bandit-interior": partial(bandit, None, 15_000),
    "launch": launching,
    "goal-target": partial(goal, "target", 100_000),
    "goal-arena": partial(goal, "arena", 100_000),
    "goal-camera": partial(goal, "camera", 50_000),
}


def machine() -> dict:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor()
    versions = {package: version(package) for package in _PACKAGES}
    return {"cpu": cpu, "cores": usable_cores(), "python": platform.python_version(), **versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"measure again: {', '.join(ROWS)}")
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts afresh")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in options.rows or ROWS:
        if options.rows or name not in results:
            results[name] = ROWS[name]() | {"machine": machine()}
            options.results.parent.mkdir(parents=True, exist_ok=True)
            partial_file = options.results.with_suffix(".partial")
            partial_file.write_text(json.dumps(results, indent=1) + "\n")
            partial_file.replace(options.results)
        print(name)
        for label, figure in results[name]["figures"].items():
            middle, least, most = (f"{value:,.6g}" for value in figure.values())
            print(f"  {label:<28}{middle:>10}  ({least} to {most})", flush=True)


if __name__ == "__main__":
    main()
