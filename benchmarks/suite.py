"""The defaults on public tasks, one run to a core: `python -m benchmarks.suite [TASK...]`.

Each run is saved as it ends, and a second command does only the runs that are missing.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from threading import Lock

import numpy as np
from scipy.stats import trim_mean

from benchmarks.harness import source_of, trial
from benchmarks.suite_tasks import TASKS, random_play, train_and_evaluate

RESULTS = Path(__file__).parent / "results" / "suite.jsonl"
RANDOM, DEFAULTS = "random play", "defaults"
WORST_SHARE = 0.8  # Of the way from random play to the target, for the worst seed.


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def runs_of(rows: list[dict], side: str, task: str) -> list[dict]:
    return [row for row in rows if (row["side"], row["task"]) == (side, task)]


def score(rows: list[dict], task: str, mean_return: float) -> float:
    """Random play scores 0, and the target 1."""
    floor = runs_of(rows, RANDOM, task)[0]["return"]
    return (mean_return - floor) / (TASKS[task].target - floor)


def passes(rows: list[dict], side: str, task: str) -> bool:
    runs, advice = runs_of(rows, side, task), TASKS[task].passes_by_advising
    scores = [score(rows, task, run["return"]) for run in runs]
    has_advised = all(advice in run["findings"] for run in runs)
    return has_advised or (median(scores) >= 1 and min(scores) >= WORST_SHARE)


def interquartile_mean(scores_by_task: list[list[float]]) -> tuple[float, float, float]:
    """With a 95% interval from resampling each task's seeds (arXiv 2108.13264)."""
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(each, (2000, len(each))) for each in scores_by_task])
    low, high = np.percentile(trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return trim_mean(np.concatenate(scores_by_task), 0.25), low, high


def report(rows: list[dict], side: str, tasks: list[str]) -> str:
    lines, scores = [f"{side:<24}{'seeds':>6}{'target':>10}{'median':>10}{'worst':>10}"], []
    for task in tasks:
        returns = [run["return"] for run in runs_of(rows, side, task)]
        figures = "".join(
            f"{each:>10,.6g}" if abs(each) > 1e4 else f"{each:>10,.4g}"
            for each in (TASKS[task].target, median(returns), min(returns))
        )
        verdict = "passes" if passes(rows, side, task) else "FAILS"
        lines.append(f"{task:<24}{len(returns):>6}{figures}  {verdict}")
        scores.append([score(rows, task, each) for each in returns])
    middle, low, high = interquartile_mean(scores)
    return "\n".join([*lines, f"Interquartile mean score: {middle:.2f} ({low:.2f} to {high:.2f})"])


def run_missing(options: argparse.Namespace, side: str, source: Path | None) -> None:
    done = {(row["side"], row["task"], row["seed"]) for row in read(options.results)}
    wanted = [(RANDOM, task, 0) for task in options.tasks]
    wanted += [(side, task, seed) for seed in range(options.seeds) for task in options.tasks]
    free_cores, writing = SimpleQueue(), Lock()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def run(side: str, task: str, seed: int) -> None:
        core = free_cores.get()
        try:
            if side == RANDOM:
                result = trial(random_play, task=task)
            else:
                arguments = {"task": task, "seed": seed, "core": core, "settings": options.set}
                result = trial(train_and_evaluate, source, **arguments)
        finally:
            free_cores.put(core)
        with writing, options.results.open("a") as file:
            file.write(json.dumps({"side": side, "task": task, "seed": seed} | result) + "\n")

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        for job in [pool.submit(run, *each) for each in wanted if each not in done]:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="; ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--commit", help="run this commit's Outpace in place of the checkout's")
    parser.add_argument("--set", action="append", default=[], help="for an ablation: KEY=VALUE")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where to save the runs")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"no task {'; '.join(sorted(unknown))}; choose from {'; '.join(TASKS)}")
    options.tasks = options.tasks or list(TASKS)
    side = " ".join(filter(None, [options.commit, *options.set])) or DEFAULTS
    with tempfile.TemporaryDirectory() as folder:
        run_missing(options, side, options.commit and source_of(options.commit, Path(folder)))
    print(report(read(options.results), side, options.tasks))


if __name__ == "__main__":
    main()
