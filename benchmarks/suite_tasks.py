"""The tasks of `benchmarks.suite`, and one run of a task."""

import os
import statistics
import tempfile
from typing import NamedTuple

import gymnasium
import numpy as np

from benchmarks import trials

CURVE_POINTS = 20
_WINDOW = 100  # Episodes in training's mean return.
_RANDOM_STEPS = 50_000
_LONGEST_EPISODE = 1000  # For an env with no time limit.


class Task(NamedTuple):
    env: str
    steps: int
    target: float
    episodes: int  # To evaluate the final policy.
    plan: str = "auto"
    passes_by_advising: str | None = None  # A finding that counts as a pass, such as "memory".


TASKS = {
    "CartPole": Task("CartPole-v1", 100_000, 500, 20, "inline"),
    "CartPole, central": Task("CartPole-v1", 100_000, 500, 20, "central"),
    "CartPole, actors": Task("CartPole-v1", 100_000, 500, 20, "actors"),
    "Acrobot": Task("Acrobot-v1", 500_000, -85, 100),
    "MountainCar": Task("MountainCar-v0", 1_000_000, -110, 100),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 300_000, 88, 20),
    "Pendulum": Task("Pendulum-v1", 100_000, -172, 500),
    "CliffWalking": Task("CliffWalking-v1", 200_000, -17, 5),
    "Taxi": Task("Taxi-v4", 300_000, 7.5, 1000),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 300_000, 0.85, 500),
    "Balance": Task("benchmarks.workloads.balance:Balance", 200_000, 200_180, 100),
    "PositionOnlyCartPole": Task(
        "popgym:popgym-PositionOnlyCartPoleEasy-v0", 500_000, 0.95, 50, passes_by_advising="memory"
    ),
    "LunarLander": Task("LunarLander-v3", 1_000_000, 242, 50),
    "BipedalWalker": Task("BipedalWalker-v3", 1_000_000, 288, 20),
    "Hopper": Task("Hopper-v5", 1_000_000, 2410, 20),
    "Walker2d": Task("Walker2d-v5", 1_000_000, 3479, 20),
    "HalfCheetah": Task("HalfCheetah-v5", 1_000_000, 5819, 10),
    "Ant": Task("Ant-v5", 1_000_000, 2000, 20),
    "Swimmer": Task("Swimmer-v5", 1_000_000, 282, 5),
    "cartpole-swingup": Task("shimmy:dm_control/cartpole-swingup-v0", 400_000, 800, 5),
    "DoorKey-8x8": Task("minigrid:MiniGrid-DoorKey-8x8-v0", 600_000, 0.9, 50),
    "MultiRoom-N4-S5": Task("minigrid:MiniGrid-MultiRoom-N4-S5-v0", 2_000_000, 0.5, 100),
}


def compile_kernels() -> dict:
    """Compiling is not timed. This task needs nearly all of the kernels, novelty's too."""
    trials.train("MountainCarContinuous-v0", steps=20_000)
    return {}


def train_and_evaluate(task: str, seed: int, core: int, settings: list[str]) -> dict:
    """Train with the defaults on one core, and evaluate the final policy on other seeds."""
    os.sched_setaffinity(0, {core})
    import outpace

    env, steps, target, episodes, plan, _ = TASKS[task]
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = outpace.train(
                env, steps=steps, seed=seed, plan=plan, set=settings, out=folder, quiet=True
            )
        except outpace.UsageError as error:
            if settings:  # A mistake in the ablation, more likely than not.
                raise
            return random_play(task) | {"refused": str(error), "findings": [], "curve": []}
        evaluation = outpace.evaluate(run, episodes=episodes, seed=1000, max_steps=2000)
        rows = trials.metrics_rows(folder)
    reached = [
        float(row["seconds"])
        for row in rows
        if int(row["episodes"]) >= _WINDOW and float(row["mean_return"]) >= target
    ]
    reached += [run.seconds] * (evaluation.mean_return >= target)
    planning = run.plan["measuring_seconds"]
    learning = getattr(run, "learning", None) or {}  # The first release has none.
    return {
        "return": evaluation.mean_return,
        "seconds": round(run.seconds, 1),
        "seconds_to_target": round(planning + reached[0], 1) if reached else None,
        "state": learning.get("state"),
        "findings": [finding["kind"] for finding in learning.get("findings", ())],
        "decisions": [f"{each['kind']} {each['steps']}" for each in learning.get("decisions", ())],
        "curve": _curve(rows, steps),
    }


def _curve(rows: list[dict], steps: int) -> list[float | None]:
    """Training's mean return at evenly spaced steps."""
    done, marks = [int(row["steps"]) for row in rows], np.linspace(0, steps, CURVE_POINTS + 1)[1:]
    returns = [rows[min(i, len(rows) - 1)]["mean_return"] for i in np.searchsorted(done, marks)]
    return [float(f"{float(each):.7g}") if each else None for each in returns]


def random_play(task: str) -> dict:
    """The mean return of uniformly random actions."""
    from benchmarks.workloads.balance import Balance

    env = Balance() if task == "Balance" else gymnasium.make(TASKS[task].env)
    env.action_space.seed(0)
    returns, steps = [], 0
    while steps < _RANDOM_STEPS:
        env.reset(seed=len(returns))
        returns.append(0.0)
        for _ in range(max(_LONGEST_EPISODE, (env.spec and env.spec.max_episode_steps) or 0)):
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            returns[-1], steps = returns[-1] + float(reward), steps + 1
            if terminated or truncated:
                break
    return {"return": statistics.fmean(returns)}
