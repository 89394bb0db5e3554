"""Shared benchmark code: run trials in fresh processes, summarise them and save the results.

A row is one comparison. A side is one library or configuration in it, and a trial is one
measurement of one side.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median

from outpace.utils.machine import usable_cores

ROOT = Path(__file__).parents[1]
_PACKAGES = ("stable-baselines3", "torch", "gymnasium", "numba", "numpy")
_TRIAL = (
    "import importlib, json, sys; module, name, arguments = sys.argv[1:]; "
    "print(json.dumps(getattr(importlib.import_module(module), name)(**json.loads(arguments))))"
)


def trial(function, source: Path | None = None, python=sys.executable, **arguments) -> dict:
    """Call `function` in a new process. With `source`, import Outpace from that folder."""
    # Under `python -m`, the module calls itself `__main__`, and only its spec has its real name.
    names = sys.modules[function.__module__].__spec__.name, function.__name__
    command = [python, "-c", _TRIAL, *names, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as cache:  # The planner remembers nothing between trials.
        variables = os.environ | {"OUTPACE_CACHE": cache}
        variables |= {"PYTHONPATH": str(source)} if source else {}
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
    if done.returncode:
        raise RuntimeError(f"{function.__name__} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def source_of(commit: str, folder: Path) -> Path:
    """Unpack a commit's source into the folder, for `trial`."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def alternating(rounds: int, **sides) -> dict[str, list[dict]]:
    """Run every side once for each seed. The order alternates, since a machine's speed drifts."""
    results = {name: [] for name in sides}
    for seed in range(rounds):
        for name in list(sides)[:: -1 if seed % 2 else 1]:
            results[name].append(sides[name](seed=seed))
    return results


def sb3_at_its_best(function, trial_steps: int, **arguments):
    """Return SB3's trial function, with the PyTorch thread count that is faster in a short run."""

    def seconds(threads: int) -> float:
        return trial(function, seed=0, threads=threads, steps=trial_steps, **arguments)["seconds"]

    threads = min({1, usable_cores()}, key=seconds)
    return lambda seed: (
        trial(function, seed=seed, threads=threads, **arguments) | {"threads": threads}
    )


def spread(values) -> dict[str, float]:
    values = list(values)
    return {"median": median(values), "least": min(values), "most": max(values)}


def one_run(run: dict) -> dict:
    """A row whose figures are the numbers of a single trial."""
    numbers = {key: value for key, value in run.items() if isinstance(value, int | float)}
    return {"figures": {key: spread([value]) for key, value in numbers.items()}, "runs": [run]}


def rate(run: dict) -> float:
    return run["steps"] / run["seconds"]


def rate_ratio(numerators: list[dict], denominators: list[dict]) -> dict[str, float]:
    return spread(rate(a) / rate(b) for a, b in zip(numerators, denominators, strict=True))


def matrix_rate_share(updates: list[dict], multiplies: list[dict]) -> dict[str, float]:
    work_done = [run | {"steps": run["steps"] * run["operations_per_step"]} for run in updates]
    return rate_ratio(work_done, multiplies)


def time_ratio(numerators: list[dict], denominators: list[dict]) -> dict[str, float]:
    return spread(
        a["seconds"] / b["seconds"] for a, b in zip(numerators, denominators, strict=True)
    )


def _gpu() -> dict:
    """Name the GPU. Run this as a trial, or importing PyTorch raises later trials' peak memory."""
    import torch

    return {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}


def machine() -> dict:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor()
    versions = {package: version(package) for package in _PACKAGES}
    return trial(_gpu) | {
        "cpu": cpu,
        "cores": usable_cores(),
        "python": platform.python_version(),
        **versions,
    }


def main(rows: dict, name: str, description: str) -> Path:
    """Measure the named rows, or else the missing ones, and save each as it finishes."""
    stored = Path(__file__).parent / "results" / f"{name}.json"
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"measure again: {', '.join(rows)}")
    parser.add_argument("--results", type=Path, default=stored, help="where to save the rows")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no row {', '.join(sorted(unknown))}; choose from {', '.join(rows)}")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for row in options.rows or rows:
        if options.rows or row not in results:
            results[row] = rows[row]() | {"machine": machine()}
            options.results.parent.mkdir(parents=True, exist_ok=True)
            partial_file = options.results.with_suffix(".partial")
            partial_file.write_text(json.dumps(results, indent=1) + "\n")
            partial_file.replace(options.results)
        print(row)
        for label, figure in results[row]["figures"].items():
            middle, least, most = (f"{value:,.6g}" for value in figure.values())
            print(f"  {label:<40}{middle:>10}  ({least} to {most})", flush=True)
    return options.results
