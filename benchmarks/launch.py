"""Measure the time from a process's start to its first env step, and its peak memory."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.workloads import Target

_STEPS = 4096
_SB3_SCRIPT = f"""
from stable_baselines3 import PPO
from benchmarks.launch import PrintsFirstStep
PPO("MlpPolicy", PrintsFirstStep(), device="cpu").learn({_STEPS})
"""


class PrintsFirstStep(Target):
    """Prints a line at the first step of any instance."""

    has_stepped = False

    def step(self, action):
        if not PrintsFirstStep.has_stepped:
            PrintsFirstStep.has_stepped = True
            print("first step", flush=True)
        return super().step(action)


def launch(side: str, cold: bool = False) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        ours = ["-m", "outpace", "train", "benchmarks.launch:PrintsFirstStep", f"--steps={_STEPS}"]
        args = [*ours, f"--out={folder}/run"] if side == "outpace" else ["-c", _SB3_SCRIPT]
        variables = os.environ | ({"NUMBA_CACHE_DIR": f"{folder}/cache"} if cold else {})
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *args],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=variables,
        )
        with process.stdout as output:
            stepped = output.readline() == b"first step\n"
            seconds = time.perf_counter() - began
            output.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode or not stepped:
        raise RuntimeError(f"{side} failed: {process.args}")
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "megabytes": usage.ru_maxrss * unit / 1e6}
