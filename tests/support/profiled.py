"""Run a few lines as a script under `outpace profile`."""

import json
import os
import sys
import textwrap
from pathlib import Path

from helpers import cli

ROOT = Path(__file__).parents[2]
WALK = """
import sys, time

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

class Walk:
    def __init__(self, work=lambda: None):
        self.work = work

    def reset(self):
        return 0

    def step(self, action):
        self.work()
        return 0, 1.0, False, {}
"""


def write(lines, prelude=WALK):
    Path("train.py").write_text(prelude + textwrap.dedent(lines))
    return "train.py"


def profile(lines, *options, python=sys.executable, args=(), prelude=WALK, **more):
    """The finished command, and its report."""
    return profile_command(options, [python, write(lines, prelude), *args], **more)


def profile_command(options, command, **more):
    done = cli("profile", "--json=report.json", *options, "--", *command, **more)
    assert Path("report.json").exists(), done.stderr
    return done, json.loads(Path("report.json").read_text())


def profile_benchmark(script, *args, python=sys.executable):
    """The script's own figures, and the report."""
    command = [python, ROOT / f"benchmarks/scripts/{script}.py", "--truth=truth.json", *args]
    done, report = profile_command((), command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return json.loads(Path("truth.json").read_text()), report


def causes_in(report):
    return [finding["cause"] for finding in report["findings"]]


def line_of(text):
    lines = Path("train.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def slices_in(path):
    """A trace's slices by row. Perfetto drops one that partly overlaps another of its row."""
    events, rows = json.loads(Path(path).read_text())["traceEvents"], {}
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for event in (event for event in events if event["ph"] == "X"):
        rows.setdefault((event["pid"], event["tid"]), []).append(event)
    for slices in rows.values():
        ends = []
        for event in slices:
            ends = [end for end in ends if end > event["ts"]] + [event["ts"] + event["dur"]]
            assert ends == sorted(ends, reverse=True)
    return {(key[0], names[key]): slices for key, slices in rows.items()}
