"""Return against wall-clock time, a panel for each row of the results."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers.tasks import TASKS

_SIDES = {
    "outpace": ("Outpace", "black"),
    "sb3": ("SB3", "#0072b2"),
    "sbx": ("SBX", "#56b4e9"),
    "sample_factory": ("Sample Factory", "#009e73"),
    "pufferlib": ("PufferLib", "#e69f00"),
    "rllib": ("RLlib", "#cc79a7"),
}
_COLUMNS = 4


def plot(results_file: Path) -> None:
    """Save a PNG beside the results."""
    results = json.loads(results_file.read_text())
    rows = [row for row in TASKS if row in results and TASKS[row].epochs]
    if not rows:
        return
    lines = -(-len(rows) // _COLUMNS)
    figure = Figure(figsize=(3.4 * _COLUMNS, 3 * lines + 0.4), layout="constrained")
    legend = {}
    for index, row in enumerate(rows, 1):
        panel, goal = figure.add_subplot(lines, _COLUMNS, index), TASKS[row].goal
        panel.set(title=f"{row}: {'equal work' if goal is None else 'a race'}", xscale="log")
        panel.minorticks_off()  # Their labels run together on a short axis.
        if goal is not None:
            panel.axhline(goal, color="grey", linestyle=":")
        for side, runs in results[row]["runs"].items():
            name, colour = _SIDES[side]
            for run in runs:
                points = np.array(run["curve"].replace(",", " ").split(), float).reshape(-1, 2)
                (legend[name],) = panel.plot(*points.T, color=colour, linewidth=1, marker=".", ms=2)
        panel.set_xlim(left=max(0.1, panel.get_xlim()[0]))
    figure.supxlabel("Seconds from the first env step; a line for each seed")
    figure.supylabel("Mean return of the last 100 episodes")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    figure.savefig(results_file.with_suffix(".png"), dpi=90)
