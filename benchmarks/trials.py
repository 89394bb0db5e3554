"""The trials of `benchmarks.speed`, and what other benchmarks' trials share with them."""

import csv
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Bandit, cartpole
from benchmarks.workloads.bandit import InteriorBandit

TARGET_SETTINGS = {
    "hidden": (128, 128),
    "rollout_steps": 10_240,
    "minibatch": 1024,
    "epochs": 3,
    "learning_rate": 3e-4,
    "lr_schedule": "constant",
}
CARTPOLE_GOAL = WORKLOADS["cartpole"].goal
ZOO_CARTPOLE = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
ZOO_CARTPOLE |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}


def train(env, **settings):
    import outpace

    with tempfile.TemporaryDirectory() as folder:
        run = outpace.train(env, out=folder, quiet=True, **settings)
        return run, outpace.load(run)


def metrics_rows(run) -> list[dict[str, str]]:
    with Path(run, "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def figures(run) -> dict:
    return {"seconds": run.seconds, "steps": run.steps, "return": run.mean_return}


def to_a_return(run) -> dict:
    """Count the time from the first env step, which includes planning."""
    return figures(run) | {"seconds": run.seconds + run.plan["measuring_seconds"]}


def outpace_cartpole(seed: int, native: bool) -> dict:
    env = "CartPole-v1" if native else cartpole
    return to_a_return(train(env, seed=seed, until_return=CARTPOLE_GOAL)[0])


def outpace_cheetah(seed: int) -> dict:
    """The time to a return of 2,000. A run that misses it counts its million steps."""
    return to_a_return(train("HalfCheetah-v5", seed=seed, steps=1_000_000, until_return=2000)[0])


def outpace_bandit(seed: int, steps: int, bounds: list[float] | None) -> dict:
    make = (lambda: Bandit(*bounds)) if bounds else (lambda: InteriorBandit(layout=seed))
    run, policy = train(make, seed=seed, steps=steps)
    env = make()
    return figures(run) | {"share": env.share_of_best(policy.act(env.reset()[0]))}


def outpace_goal(seed: int, workload: str, steps: int) -> dict:
    task = WORKLOADS[workload]
    return to_a_return(train(task.make, seed=seed, steps=steps, until_return=task.goal)[0])


def outpace_settings(seed: int, env: str, goal: float, steps: int, settings: dict) -> dict:
    """Use a constant learning rate, as `until_return` alone does at first. `steps` is a cutoff."""
    limits = {"until_return": goal, "steps": steps, "lr_schedule": "constant"}
    return to_a_return(train(env, seed=seed, **limits, **settings)[0])


def sb3_cartpole(seed: int, threads: int, steps: int = 100_000) -> dict:
    """Use the settings of RL Baselines3 Zoo."""
    return sb3(_sb3_envs(cartpole, 8, seed), seed, threads, steps, CARTPOLE_GOAL, ZOO_CARTPOLE)


def _sb3_envs(make, count: int, seed: int):
    from stable_baselines3.common.env_util import make_vec_env

    return make_vec_env(make, count, seed)


def sb3(envs, seed: int, threads: int, steps: int, goal: float | None, settings: dict) -> dict:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback

    def mean_return() -> float | None:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return statistics.fmean(returns) if returns else None

    class Stopwatch(BaseCallback):
        def _on_training_start(self) -> None:
            self.began = time.perf_counter()

        def _on_step(self) -> bool:
            if goal is None or len(model.ep_info_buffer) < 100 or self.n_calls % 32:
                return True
            return mean_return() < goal

    torch.set_num_threads(threads)
    model = PPO(env=envs, seed=seed, device="cpu", **{"policy": "MlpPolicy"} | settings)
    model.learn(steps, stopwatch := Stopwatch())
    seconds = time.perf_counter() - stopwatch.began
    return {"seconds": seconds, "steps": model.num_timesteps, "return": mean_return()}
