"""`outpace profile` on scripts with one planted cause each, and what it costs a script.

Each script keeps its own stopwatch, which is the truth. `bandit` and `keras_predict` run under
interpreters of their own: `.ci/clients DIR rllib keras`, and OUTPACE_CLIENTS=DIR.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import alternating, main, rate, rate_ratio, spread
from outpace.profiling import causes

ROOT = Path(__file__).parents[1]
ROUNDS, COST_ROUNDS = 3, 10
PLANTED = {
    "camera": causes.IDLE_SIMULATOR.name,
    "arena": "Rendering is in the training loop",
    "bandit": causes.EPOCHS.name,
    "target": causes.BATCH_OF_ONE.name,
    "rgbd": causes.SUBPROCESSES.name,
    "pipes": causes.SUBPROCESSES.name,
    "series": causes.SERIES.name,
    "stragglers": causes.STRAGGLERS.name,
    "resets": "Resets are slow",
    "threads": causes.THREADS.name,
    "evaluation": causes.EVALUATION.name,
    "summaries": causes.LOGGING.name,
    "keras_predict": causes.KERAS_PREDICT.name,
}
CLIENTS = {"bandit": "rllib", "keras_predict": "keras"}


def run(script: str, *options: str, is_profiled: bool = True, seed: int = 0) -> dict:
    """The script's own figures, with the profile of that same run."""
    python = sys.executable
    if script in CLIENTS:
        python = Path(os.environ["OUTPACE_CLIENTS"], CLIENTS[script], "bin/python")
    command = [python, ROOT / f"benchmarks/scripts/{script}.py", *options, "--truth=truth.json"]
    if is_profiled:
        command = [sys.executable, "-m", "outpace", "profile", "--json=p.json", "--", *command]
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{script} failed:\n{done.stderr}")
        truth = json.loads(Path(folder, "truth.json").read_text())
        if not is_profiled:
            return truth
        profile = json.loads(Path(folder, "p.json").read_text())
    gains = {finding["cause"]: finding["predicted_speedup"] for finding in profile["findings"]}
    return truth | {"profiled_shares": profile["shares"], "findings": gains}


def share_error(run: dict) -> float:
    return 100 * max(abs(run["profiled_shares"][p] - share) for p, share in run["shares"].items())


def planted(script: str) -> dict:
    runs = alternating(ROUNDS, slow=partial(run, script), cured=partial(run, script, "--cured"))
    cause, slow, cured = PLANTED[script], runs["slow"], runs["cured"]
    predicted = spread(each["findings"].get(cause, 1.0) for each in slow)
    measured = rate_ratio(cured, slow)
    return runs | {
        "figures": {
            "ranked first": spread(int(next(iter(r["findings"]), "") == cause) for r in slow),
            "gone from the twin": spread(int(cause not in r["findings"]) for r in cured),
            "worst share, points off": spread(map(share_error, slow)),
            "the twin's worst share, points off": spread(map(share_error, cured)),
            "predicted speed-up": predicted,
            "measured speed-up": measured,
            "predicted over measured": spread([predicted["median"] / measured["median"]]),
        }
    }


def with_and_without(script: str) -> dict[str, list[dict]]:
    plain = partial(run, script, is_profiled=False)
    return alternating(COST_ROUNDS, profiled=partial(run, script), plain=plain, control=plain)


def step_cost() -> dict:
    runs = with_and_without("bare_steps")

    def added(side: str) -> dict:
        pairs = zip(runs[side], runs["plain"], strict=True)
        return spread(1e6 * (a["cpu"] / a["steps"] - b["cpu"] / b["steps"]) for a, b in pairs)

    return runs | {"figures": {"us of CPU added": added("profiled"), "control": added("control")}}


def sb3_cost() -> dict:
    runs = with_and_without("sb3_defaults")
    figures = {
        "time over plain": rate_ratio(runs["plain"], runs["profiled"]),
        "control": rate_ratio(runs["plain"], runs["control"]),
        "plain steps/s": spread(map(rate, runs["plain"])),
    }
    return runs | {"figures": figures}


if __name__ == "__main__":
    rows = {script: partial(planted, script) for script in PLANTED}
    main(rows | {"step-cost": step_cost, "sb3-cost": sb3_cost}, "profiler", __doc__)
