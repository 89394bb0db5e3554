"""`outpace profile` on scripts with one planted cause each, and what it costs a script.

Each script times itself, as the reference. `bandit` and `keras_predict` run under
interpreters of their own: `.ci/clients DIR rllib keras`, and OUTPACE_CLIENTS=DIR.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.harness import alternating, main, rate, rate_ratio, spread
from outpace.tools.profile import causes

ROOT = Path(__file__).parents[1]
VARIABLES = os.environ | {"PYTHONPATH": str(ROOT)}
ROUNDS, COST_ROUNDS, TURN_SECONDS = 3, 10, 0.1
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


def command_for(script: str, *options: str, is_profiled: bool = True) -> list:
    python = sys.executable
    if script in CLIENTS:
        python = Path(os.environ["OUTPACE_CLIENTS"], CLIENTS[script], "bin/python")
    command = [python, ROOT / f"benchmarks/scripts/{script}.py", *options]
    if is_profiled:
        return [sys.executable, "-m", "outpace", "profile", "--json=profile.json", "--", *command]
    return command


def run(script: str, *options: str, seed: int = 0) -> dict:
    """Return the script's own timings, with the profile of the same run."""
    command = command_for(script, *options, "--truth=truth.json")
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=VARIABLES, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{script} failed:\n{done.stderr}")
        truth, profile = (
            json.loads(Path(folder, f"{n}.json").read_text()) for n in ("truth", "profile")
        )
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


def by_turns(script: list[str], is_profiled: bool, seed: int) -> dict[str, dict]:
    """Time a script against an unprofiled one. They take short turns, each paused for the other.

    Whole runs would differ by far more than the profiler's cost.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sides, results, seconds = {}, {}, {"side": 0.0, "plain": 0.0}
        for name in list(seconds)[:: -1 if seed % 2 else 1]:
            command = command_for(*script, is_profiled=is_profiled and name == "side")
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.DEVNULL,
            }
            side = subprocess.Popen(
                command, cwd=folder, env=VARIABLES, start_new_session=True, **pipes
            )
            sides[name] = stack.enter_context(side)
            stack.callback(os.killpg, side.pid, signal.SIGCONT)
        for side in sides.values():
            side.stdout.readline()  # Wait until the script is ready.
            os.killpg(side.pid, signal.SIGSTOP)
            os.write(side.stdin.fileno(), b"go\n")
        while len(results) < len(sides):
            for name, side in sides.items():
                if name not in results:
                    began = perf_counter()
                    os.killpg(side.pid, signal.SIGCONT)
                    if select.select([side.stdout], [], [], TURN_SECONDS)[0]:
                        results[name] = json.loads(side.stdout.readline())
                    os.killpg(side.pid, signal.SIGSTOP)
                    seconds[name] += perf_counter() - began
        return {name: results[name] | {"seconds": seconds[name]} for name in sides}


def cost(script: list[str], label: str, figure, rounds: int = COST_ROUNDS) -> dict:
    sides = {
        "profiled": partial(by_turns, script, True),
        "control": partial(by_turns, script, False),
    }
    runs = alternating(rounds, **sides)
    figures = {name: spread(figure(**pair) for pair in pairs) for name, pairs in runs.items()}
    plain = spread(rate(pair["plain"]) for pair in runs["profiled"])
    return runs | {
        "figures": {label: figures["profiled"], "control": figures["control"], "steps/s": plain}
    }


def cpu_added(side: dict, plain: dict) -> float:
    return 1e6 * (side["cpu"] - plain["cpu"]) / plain["steps"]


def time_ratio(side: dict, plain: dict) -> float:
    return side["seconds"] / plain["seconds"]


if __name__ == "__main__":
    rows = {script: partial(planted, script) for script in PLANTED}
    rows["step-cost"] = partial(cost, ["bare_steps"], "us of CPU added", cpu_added)
    rows["sb3-cost"] = partial(cost, ["sb3_defaults", "4096"], "time over plain", time_ratio)
    # About as long as it takes to learn CartPole.
    rows["sb3-whole-cost"] = partial(
        cost, ["sb3_defaults", "51200"], "time over plain", time_ratio, 3
    )
    main(rows, "profiler", __doc__)
