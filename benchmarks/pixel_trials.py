"""The trials of `benchmarks.pixels`. Each function measures one side, once."""

import math
import tempfile
from pathlib import Path

from benchmarks.planner_trials import DOOM
from benchmarks.trials import metrics_rows, to_a_return
from benchmarks.update_setup import compiled_learning
from benchmarks.worker_trials import timed
from benchmarks.workloads import Arena, Camera
from benchmarks.workloads.catch import Catch
from benchmarks.workloads.first_person import FRAME_SKIP

_CAR_RACING = {"action_repeat": 4, "frame_stack": 2}  # As in the example's own command.
# By task: the env, the goal, the time limit and any other settings.
TASKS = {
    "catch": (Catch, 0.8, "2m", {}),
    "doom-240x320": (DOOM, 70, "4m", {"env_arg": {"frame_skip": FRAME_SKIP}}),
    "camera": (Camera, 60, "10m", {}),
    "pong": ("ALE/Pong-v5", 15, "1h", {}),
    "car-racing": ("examples/car_racing.py:make", 700, "30m", _CAR_RACING),
}
_EVALUATION_EPISODES = 10


def to_the_goal(seed: int, task: str, time: str | None = None) -> dict:
    import outpace

    env, goal, usual_time, settings = TASKS[task]
    with tempfile.TemporaryDirectory() as folder:
        limits = {"until_return": goal, "time": time or usual_time}
        run = outpace.train(env, seed=seed, out=folder, quiet=True, **limits, **settings)
        evaluation = outpace.evaluate(run, episodes=_EVALUATION_EPISODES, seed=1000)
        outcome = {"reached": run.stopped_by == "return", "evaluated": evaluation.mean_return}
        if task == "camera":
            outcome["steps for 10 episodes"] = _steps_for_10_episodes(Path(folder), goal)
    return to_a_return(run) | outcome | {"algo": getattr(run, "algo", "ppo")}  # As in the release.


def _steps_for_10_episodes(run: Path, goal: float) -> int:
    """When the last 10 episodes reached the goal. Most of a run only fills the window of 100."""
    rows = [row for row in metrics_rows(run) if int(row["episodes"]) <= 100]
    totals = {int(row["episodes"]): float(row["mean_return"] or 0) for row in rows}
    totals = {episodes: episodes * mean for episodes, mean in totals.items()} | {0: 0.0}
    for row in rows:
        now = int(row["episodes"])
        before = max((each for each in totals if each <= now - 10), default=None)
        if before is not None and totals[now] - totals[before] >= goal * (now - before):
            return int(row["steps"])
    raise ValueError("The first 100 episodes did not reach the goal.")


def update(seed: int, cnn: str, seconds: float) -> dict:
    """Time PPO's whole update on `arena`'s spaces, on every core. A step is one sample of an epoch.

    Only the CNN's multiply-adds count as work done.
    """
    from outpace.algorithms import factory

    setup = compiled_learning(Arena(), {"algo": "ppo", "seed": seed, "cnn": cnn}, envs=8)
    with setup as (config, network, backend, rollout, snapshot):
        learner = factory.learner_for_timing(config, network, backend, rollout, config.epochs)
        learner.restore(snapshot, None)

        def learn() -> None:
            rollout["version"][:] = learner.snapshot().version  # No lag.
            learner.step(1e-3)

        learn()
        result = timed(learn, seconds, config.rollout_steps * config.epochs)
    (layers,) = network.cnns
    first = math.prod(layers.convolutions[0].output_shape[:2]) * math.prod(layers.weight_shapes[0])
    # The pixels need no gradient, and one more forward pass for each update gives the values.
    return result | {
        "operations_per_step": 2 * ((3 + 1 / config.epochs) * layers.multiply_adds - first)
    }
