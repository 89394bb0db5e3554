"""The tables and the plot of `benchmarks.suite`."""

import json
import math
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks.suite_tasks import CURVE_POINTS, TASKS

RESULTS = Path(__file__).parent / "results" / "suite.jsonl"
RANDOM, DEFAULTS, ZOO, RELEASE = "random play", "defaults", "zoo", "c5bdd50"
WORST_SHARE = 0.8  # Of the way from random play to the target, for the worst seed.
_COLUMNS = 5


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def runs_of(rows: list[dict], side: str, task: str) -> list[dict]:
    return [row for row in rows if (row["side"], row["task"]) == (side, task)]


def returns_of(rows: list[dict], side: str, task: str) -> np.ndarray:
    return np.array([run["return"] for run in runs_of(rows, side, task)])


def score(rows: list[dict], task: str, returns: np.ndarray) -> np.ndarray:
    """Random play scores 0, and the target 1."""
    floor = runs_of(rows, RANDOM, task)[0]["return"]
    return (returns - floor) / (TASKS[task].target - floor)


def passes(rows: list[dict], side: str, task: str) -> bool:
    runs, advice = runs_of(rows, side, task), TASKS[task].passes_by_advising
    scores = score(rows, task, returns_of(rows, side, task))
    has_reached = median(scores) >= 1 and min(scores) >= WORST_SHARE
    return has_reached or all(advice in run["findings"] for run in runs)


def interquartile_mean(rows: list[dict], side: str, tasks: list[str]) -> str:
    """Of the scores, with a 95% interval from resampling each task's seeds (arXiv 2108.13264)."""

    def middle_half(scores: np.ndarray) -> np.ndarray:
        quarter = scores.shape[-1] // 4
        return np.sort(scores)[..., quarter : scores.shape[-1] - quarter].mean(axis=-1)

    rng = np.random.default_rng(0)
    by_task = [np.sort(score(rows, task, returns_of(rows, side, task))) for task in tasks]
    resampled = np.hstack([rng.choice(each, (2000, len(each))) for each in by_task])
    low, high = np.percentile(middle_half(resampled), [2.5, 97.5])
    return f"{middle_half(np.concatenate(by_task)):.2f} ({low:.2f} to {high:.2f})"


def shown(mean_return: float) -> str:
    return f"{mean_return:,.0f}" if abs(mean_return) >= 20 else f"{mean_return:.3g}"


def return_cells(rows: list[dict], side: str, task: str) -> list[str]:
    """The number of seeds, the median return, the worst, and whether the task passes."""
    returns = returns_of(rows, side, task)
    verdict = "yes" if passes(rows, side, task) else "no"
    return [str(len(returns)), shown(median(returns)), shown(min(returns)), verdict]


def times_sooner(rows: list[dict], side: str, task: str) -> tuple[float, float, float, float]:
    """Our median and worst seconds to the target, the zoo's median, and the medians' ratio."""
    theirs = {run["seed"]: run["seconds"] for run in runs_of(rows, ZOO, task)}
    paired = [run for run in runs_of(rows, side, task) if run["seed"] in theirs]
    ours, zoo = [run["seconds_to_target"] or math.inf for run in paired], median(theirs.values())
    return median(ours), max(ours), zoo, zoo / median(ours)


def returns_table(rows: list[dict], side: str, tasks: list[str]) -> str:
    lines = [_line(side, "target", "seeds", "median", "worst", "passes")]
    lines += [_line(t, shown(TASKS[t].target), *return_cells(rows, side, t)) for t in tasks]
    return "\n".join([*lines, f"Interquartile mean score: {interquartile_mean(rows, side, tasks)}"])


def zoo_table(rows: list[dict], side: str, tasks: list[str]) -> str:
    figures = {task: times_sooner(rows, side, task) for task in tasks}
    lines = [_line("seconds to the target", "median", "worst", "zoo", "sooner")]
    lines += [_line(task, *(f"{each:.1f}" for each in figures[task])) for task in tasks]
    ratios = [each[-1] for each in figures.values()]
    overall = geometric_mean(ratios) if all(ratios) else 0.0
    return "\n".join([*lines, f"Sooner, in the geometric mean: {overall:.1f}x"])


def _line(label: str, *cells: str) -> str:
    return f"{label:<24}" + "".join(f"{cell:>10}" for cell in cells)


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
                (legend[side],) = panel.plot(
                    steps[: len(scores)], scores, color=colour, linewidth=0.8
                )
    figure.supxlabel("Thousands of steps; a line for each seed")
    figure.supylabel("Training's return: random play is 0, and the target 1")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=80)
