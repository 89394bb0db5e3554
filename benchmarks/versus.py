"""This checkout beside an earlier commit: `python -m benchmarks.versus COMMIT [ROW...]`.

It prints this checkout's speed as a share of the commit's, and stores nothing. For a time to a
return, it also prints both sides' median and worst seconds.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import planner_trials, trials
from benchmarks.harness import ROOT, alternating, rate_ratio, source_of, spread, time_ratio, trial

_RATIO = "{median:.2f}  ({least:.2f} to {most:.2f})"
_EQUAL_WORK = {"workload": "target", "seconds": 2, **trials.TARGET_SETTINGS}
_IN_WORKERS = {"workload": "cartpole", "seconds": 2, "envs": 64, "workers": 2}

# For each row: its trial, and that trial's arguments.
ROWS = {
    "equal-work-1": (planner_trials.timed, _EQUAL_WORK | {"envs": 1}),
    "equal-work-16": (planner_trials.timed, _EQUAL_WORK | {"envs": 16}),
    "cartpole": (trials.outpace_cartpole, {"native": False}),
    "bandit": (trials.outpace_goal, {"workload": "bandit", "steps": 200_000}),
    "cheetah": (trials.outpace_cheetah, {}),
    "central": (planner_trials.timed, _IN_WORKERS | {"plan": "central"}),
    "actors": (planner_trials.timed, _IN_WORKERS | {"plan": "actors"}),
    "planned-straggler": (planner_trials.timed, {"workload": "straggler", "seconds": 5}),
    "planned-arena": (planner_trials.timed, {"workload": "arena", "seconds": 5}),
}


def compare(row: str, earlier: Path, pairs: int) -> str:
    function, arguments = ROWS[row]
    sides = {
        name: partial(trial, function, source, **arguments)
        for name, source in (("now", ROOT / "src"), ("earlier", earlier))
    }
    for side in sides.values():
        side(seed=0)  # An untimed run compiles the kernels.
    runs = alternating(pairs, **sides)
    if "seconds" in arguments:
        return _RATIO.format(**rate_ratio(runs["now"], runs["earlier"]))
    times = (
        "{name} {median:.1f} s, worst {most:.1f} s".format(
            name=name, **spread(run["seconds"] for run in side)
        )
        for name, side in runs.items()
    )
    return "; ".join([_RATIO.format(**time_ratio(runs["earlier"], runs["now"])), *times])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="HEAD is a control, if nothing is uncommitted")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--pairs", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as folder:
        earlier = source_of(options.commit, Path(folder))
        for row in options.rows or ROWS:
            print(f"{row:<20}{compare(row, earlier, options.pairs)}", flush=True)


if __name__ == "__main__":
    main()
