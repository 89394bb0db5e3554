"""The tables and the plot of `benchmarks.suite`."""

import math
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from scipy.stats import trim_mean

from benchmarks.suite_tasks import CURVE_POINTS, TASKS

RANDOM, DEFAULTS, ZOO = "random play", "defaults", "zoo"
WORST_SHARE = 0.8  # Of the way from random play to the target, for the worst seed.
_COLUMNS = 5


def runs_of(rows: list[dict], side: str, task: str) -> list[dict]:
    return [row for row in rows if (row["side"], row["task"]) == (side, task)]


def score(rows: list[dict], task: str, mean_return: float) -> float:
    """Random play scores 0, and the target 1."""
    floor = runs_of(rows, RANDOM, task)[0]["return"]
    return (mean_return - floor) / (TASKS[task].target - floor)


def passes(rows: list[dict], side: str, task: str) -> bool:
    runs, advice = runs_of(rows, side, task), TASKS[task].passes_by_advising
    scores = [score(rows, task, run["return"]) for run in runs]
    has_reached = median(scores) >= 1 and min(scores) >= WORST_SHARE
    return has_reached or all(advice in run["findings"] for run in runs)


def interquartile_mean(scores_by_task: list[list[float]]) -> tuple[float, float, float]:
    """With a 95% interval from resampling each task's seeds (arXiv 2108.13264)."""
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(each, (2000, len(each))) for each in scores_by_task])
    low, high = np.percentile(trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return trim_mean(np.concatenate(scores_by_task), 0.25), low, high


def returns_table(rows: list[dict], side: str, tasks: list[str]) -> str:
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


def zoo_table(rows: list[dict], side: str, tasks: list[str]) -> str:
    """The median seconds to each target. A run of ours that misses it takes for ever."""
    lines, ratios = [f"{'seconds to the target':<24}{'ours':>10}{'worst':>10}{'zoo':>10}"], []
    for task in tasks:
        ours = [run["seconds_to_target"] or math.inf for run in runs_of(rows, side, task)]
        zoo = median(run["seconds"] for run in runs_of(rows, ZOO, task))
        ratios.append(zoo / median(ours))
        figures = "".join(f"{each:>10.1f}" for each in (median(ours), max(ours), zoo, ratios[-1]))
        lines.append(f"{task:<24}{figures}x")
    overall = geometric_mean(ratios) if all(ratios) else 0.0
    return "\n".join([*lines, f"Sooner, in the geometric mean: {overall:.1f}x"])


def plot(rows: list[dict], sides: list[str], path: Path) -> None:
    """Training's return against steps, with a panel for each task and a line for each seed."""
    from matplotlib.figure import Figure

    tasks = [task for task in TASKS if runs_of(rows, sides[-1], task) and "," not in task]
    lines = math.ceil(len(tasks) / _COLUMNS)
    figure, legend = Figure(figsize=(2.6 * _COLUMNS, 2 * lines + 0.6), layout="constrained"), {}
    for index, task in enumerate(tasks, 1):
        panel = figure.add_subplot(lines, _COLUMNS, index, title=task, ylim=(-0.1, 1.6))
        panel.axhline(1, color="grey", linestyle=":")
        steps = np.linspace(0, TASKS[task].steps / 1000, CURVE_POINTS + 1)[1:]
        for side, colour in zip(sides[::-1], ("black", "#e69f00"), strict=False):
            for run in runs_of(rows, side, task):
                scores = score(rows, task, np.array(run["curve"], float))
                (legend[side],) = panel.plot(steps, scores, color=colour, linewidth=0.8)
    figure.supxlabel("Thousands of steps; a line for each seed")
    figure.supylabel("Training's return: random play is 0, and the target 1")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=80)
