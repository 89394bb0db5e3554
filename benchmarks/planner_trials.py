"""The trials of `benchmarks.planner`. Each function measures one side, once."""

import tempfile
from pathlib import Path

import yaml

import outpace
from benchmarks.workloads import WORKLOADS

DOOM = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"
_IDS = {"cheetah": "HalfCheetah-v5", "doom": DOOM}
_LEARNING = ("rollout_steps", "first_rollout_steps", "minibatch", "epochs", "cnn")
_SHOWN = ("kind", "envs", "workers", "overlap", "device", "act_device")


def timed(seed: int, workload: str, seconds: float, **settings) -> dict:
    env = _IDS.get(workload) or WORKLOADS[workload].make
    with tempfile.TemporaryDirectory() as folder:
        run = outpace.train(env, out=folder, quiet=True, seed=seed, time=seconds, **settings)
        config = yaml.safe_load(Path(folder, "config.yaml").read_text())
    return {
        "steps": run.steps,
        "seconds": run.seconds,
        "predicted": run.plan["predicted_steps_per_second"],
        "measuring": run.plan["measuring_seconds"],
        "plan": {key: run.plan[key] for key in _SHOWN},
        "learning": {key: config[key] for key in _LEARNING if config.get(key)},
    }
