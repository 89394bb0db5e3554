"""Run a few lines as a script under `outpace profile`, and read traces."""

import json
import math
import sys
import textwrap
from pathlib import Path

from outpace.tools.profile import command
from outpace.tools.profile.explain import build_profile
from outpace.tools.profile.roles import assign_roles
from outpace.tools.profile.running import run_script

PRELUDE = """
import sys, time

def wait_until_sampled(pause=lambda: time.sleep(0.001)):
    '''Return once the probe's thread has read the stacks a few times.'''
    calls, read_frames = [], sys._current_frames
    sys._current_frames = lambda: calls.append(1) or read_frames()
    while len(calls) < 6:
        pause()
    sys._current_frames = read_frames

class Walk:
    def __init__(self, work=lambda: None):
        self.work = work

    def reset(self):
        return 0

    def step(self, action):
        self.work()
        return 0, 1.0, False, {}
"""


def write_script(lines):
    Path("train.py").write_text(PRELUDE + textwrap.dedent(lines))
    return "train.py"


def profile(lines, *args, python=sys.executable, duration=None, **files):
    """Profile the lines from this process, and return the report."""
    return command.profile([str(python), write_script(lines), *map(str, args)], duration, **files)


def profile_threads(*words):
    """Profile a command that must succeed, and return its report and its analysed threads."""
    script = run_script([str(word) for word in words], math.inf)
    assert script.status == 0
    run = assign_roles(script.recording)
    return build_profile(script, run), run


def slices_in(path):
    """Return a trace's slices by row. They must nest, or Perfetto would drop some."""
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
