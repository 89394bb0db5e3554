"""The trials of `benchmarks.imitation`. Each function measures one side, once."""

import math
import tempfile
from functools import cache, partial
from pathlib import Path

import outpace
from benchmarks.suite_tasks import TASKS
from benchmarks.workloads import Camera
from benchmarks.workloads.experts import PendulumFromPixels, drive, walk_to_the_goal

_EVALUATION = {"episodes": 10, "seed": 1000}
_HOPPER, _SPARSE = "Hopper-v5", "minigrid:MiniGrid-DoorKey-16x16-v0"
_CHECKPOINTS = {"checkpoint_every": 2048, "keep_checkpoints": 1000}
_CLEARLY_ABOVE, _IN_A_ROW = 1.05, 3


def camera(seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        steps = 60 * 60  # A minute of the simulator's time.
        run = outpace.train(Camera, expert=drive, steps=steps, seed=seed, out=folder, quiet=True)
        env_arg = {"tick_seconds": 0}
        ours = outpace.evaluate(run, env_arg=env_arg, **_EVALUATION).mean_return
        theirs = outpace.evaluate(drive, Camera, env_arg=env_arg, **_EVALUATION).mean_return
    return {"return": ours, "expert's return": theirs, "steps": run.steps}


def hopper(seed: int, has_expert: bool) -> dict:
    """Count the steps until three checkpoints in a row are clearly better than the expert."""
    with tempfile.TemporaryDirectory() as folder:
        teacher, target = Path(folder, "teacher"), TASKS["Hopper"].target
        checkpoint, expert_return = _train_an_expert(teacher, target / 3)
        expert = partial(_act, teacher, checkpoint) if has_expert else None
        settings = {"steps": "1M", "until_return": target, "seed": seed, **_CHECKPOINTS}
        run = outpace.train(_HOPPER, expert=expert, out=Path(folder, "run"), quiet=True, **settings)
        curve, passed_at = [], math.inf
        for steps in _checkpoints(run.path):
            curve.append((steps, _greedy(run, steps).mean_return))
            last = curve[-_IN_A_ROW:]
            if sum(value > _CLEARLY_ABOVE * expert_return for _, value in last) == _IN_A_ROW:
                passed_at = last[0][0]
                break
        final = outpace.evaluate(run, **_EVALUATION).mean_return
    took_over = run.learning["decisions"][0]["steps"] if has_expert else 0
    lowest = min(value for steps, value in curve if steps > took_over)
    return {
        "expert's return": expert_return,
        "steps to pass the expert": min(passed_at, run.steps),
        "lowest return on the way": lowest,
        "steps": run.steps,
        "return": final,
    }


def sparse(seed: int, has_demos: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        demos, out = Path(folder, "demos") if has_demos else None, Path(folder, "run")
        common = {"env_arg": {"size": 32}, "seed": seed}
        if demos:
            outpace.evaluate(walk_to_the_goal, _SPARSE, episodes=10, record=demos, **common)
        limits = {"steps": "1M", "until_return": 0.95}
        run = outpace.train(_SPARSE, demos=demos, out=out, quiet=True, **common, **limits)
        return _result(run)


def pendulum(seed: int, algo: str, is_privileged: bool) -> dict:
    """The same steps for both sides. SAC's gradient steps are fixed too."""
    settings = {"steps": "8k", "update_ratio": 0.5} if algo == "sac" else {"steps": "100k"}
    settings |= {
        "algo": algo,
        "frame_stack": 2,
        "critic_only": ["state"] if is_privileged else None,
    }
    settings |= {"env_arg": {"has_state": is_privileged}, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        return _result(outpace.train(PendulumFromPixels, out=folder, quiet=True, **settings))


def _result(run: outpace.Run) -> dict:
    return {"steps": run.steps, "return": outpace.evaluate(run, **_EVALUATION).mean_return}


def _train_an_expert(folder: Path, wanted: float) -> tuple[int, float]:
    """The checkpoint of a fixed run that is most reliably near this return, and its return."""
    settings = {"steps": "100k", "seed": 100, "lr_schedule": "constant", **_CHECKPOINTS}
    outpace.train(_HOPPER, algo="ppo", plan="inline", out=folder, quiet=True, **settings)
    played = {steps: _greedy(folder, steps) for steps in _checkpoints(folder)}
    best = min(played, key=lambda s: abs(played[s].mean_return - wanted) + played[s].std_return)
    return best, played[best].mean_return


def _checkpoints(run: Path) -> list[int]:
    return sorted(int(each.name.split("-")[1]) for each in run.glob("checkpoints/step-*"))


def _greedy(run, checkpoint: int):
    return outpace.evaluate(run, checkpoint=checkpoint, sample=False, episodes=5, seed=1000)


@cache
def _policy(run: Path, checkpoint: int):
    return outpace.load(run, checkpoint=checkpoint, sample=False)


def _act(run: Path, checkpoint: int, obs):
    return _policy(run, checkpoint).act(obs)
