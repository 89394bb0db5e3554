"""Every workload beside SB3, SBX, Sample Factory, PufferLib and RLlib: `-m benchmarks.peers`.

The peers are installed from PyPI into the folder that OUTPACE_PEERS names, or else into
~/.cache/outpace-peers. They take several GB, and PufferLib needs a C++ compiler.
"""

from functools import partial
from statistics import median

from benchmarks.harness import alternating, main, rate, rate_ratio, spread, time_ratio
from benchmarks.peers.environments import PEERS, NotInstalled, python_of, versions
from benchmarks.peers.plots import plot
from benchmarks.peers.running import SideFailed, trial
from benchmarks.peers.tasks import TASKS

_WARM_UP_SECONDS = 120


def compared(row: str) -> dict:
    absent: dict[str, str] = {}
    sides = "outpace", *(TASKS[row].peers or PEERS)
    for peer in sides[1:]:  # Install the peers before anything is timed.
        try:
            python_of(peer)
        except NotInstalled as reason:
            absent[peer] = f"The install failed: {reason}"

    # Compile the kernels, untimed. A race runs to its goal, since planning alone can take seconds.
    trial("outpace", row, 0, seconds=1 if TASKS[row].goal is None else _WARM_UP_SECONDS)

    def attempt(side: str, seed: int) -> dict | None:
        try:
            return None if side in absent else trial(side, row, seed)
        except SideFailed as reason:
            if side == "outpace":
                raise
            absent[side] = f"It failed with seed {seed}: {reason}"
            return None

    runs = alternating(TASKS[row].seeds, **{side: partial(attempt, side) for side in sides})
    runs = {side: results for side, results in runs.items() if side not in absent}
    for side, reason in absent.items():
        print(f"{row} is without {side}. {reason}")
    figures = _equal_work(runs) if TASKS[row].goal is None else _time_to_goal(runs)
    for side, results in runs.items():
        figures[f"{side} start-up seconds"] = spread(run["start-up"] for run in results)
    installed = {peer: versions(peer) for peer in runs if peer != "outpace"}
    return {"figures": figures, "absent": absent, "versions": installed, "runs": runs}


def _equal_work(runs: dict[str, list[dict]]) -> dict:
    figures = {f"{side} steps/s": spread(map(rate, results)) for side, results in runs.items()}
    if peers := list(runs)[1:]:
        best = max(peers, key=lambda peer: median(map(rate, runs[peer])))
        figures[f"times the best, {best}"] = rate_ratio(runs["outpace"], runs[best])
    return figures


def _time_to_goal(runs: dict[str, list[dict]]) -> dict:
    """Compare times to the goal. A run that missed the goal counts with its time limit."""
    figures = {}
    for side, results in runs.items():
        figures[f"{side} seconds"] = spread(run["seconds"] for run in results)
        figures[f"{side} return"] = spread(run["return"] or 0.0 for run in results)
        figures[f"{side} seeds that reached the goal"] = spread(
            [sum(r["reached"] for r in results)]
        )

    def rank(peer: str) -> tuple[float, float]:
        return figures[f"{peer} seconds"]["median"], -figures[f"{peer} return"]["median"]

    if peers := list(runs)[1:]:
        best = min(peers, key=rank)
        figures[f"times sooner than the best, {best}"] = time_ratio(runs[best], runs["outpace"])
    return figures


if __name__ == "__main__":
    plot(main({row: partial(compared, row) for row in TASKS}, "peers", __doc__))
