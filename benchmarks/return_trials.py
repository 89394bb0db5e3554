"""The trials of `benchmarks.returns`. Each function measures one side, once."""

import statistics
import tempfile
import time
from pathlib import Path

import gymnasium

from benchmarks.trials import metrics_rows
from benchmarks.workloads import Bandit

EPISODES = 30
PENDULUM_GOAL, PENDULUM_WINDOW, PENDULUM_STEPS = -200, 10, 30_000


def breakout() -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


def outpace_return(seed: int, env: str, algo: str, steps: int) -> dict:
    import outpace

    source = {"breakout": breakout, "bandit": Bandit}.get(env, env)
    with tempfile.TemporaryDirectory() as folder:
        run = outpace.train(source, algo=algo, steps=steps, seed=seed, out=folder, quiet=True)
        evaluated = outpace.evaluate(run, episodes=EPISODES, seed=1000).mean_return
        rows = [row for row in metrics_rows(folder) if int(row["episodes"]) >= 100]
    best = max((float(row["mean_return"]) for row in rows), default=run.mean_return)
    return {"return": run.mean_return, "best": best, "evaluated": evaluated, "seconds": run.seconds}


class _TimedPendulum(gymnasium.Wrapper):
    """Times both sides from the first step of any env instance, including the planner's."""

    def __init__(self, log: str) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        self._log, self._return, self._is_first_step = Path(log), 0.0, True

    def reset(self, **keywords):
        self._return = 0.0
        return super().reset(**keywords)

    def step(self, action):
        if self._is_first_step:
            self._is_first_step = False
            self._write("nan")
        result = super().step(action)
        self._return += result[1]
        if result[3]:
            self._write(self._return)
        return result

    def _write(self, episode_return) -> None:
        with self._log.open("a") as file:
            file.write(f"{time.time()} {episode_return}\n")


def _progress(log: str) -> dict:
    """Return the time at which the mean of the last few episodes first reached the goal."""
    entries = [line.split() for line in Path(log).read_text().splitlines(True) if line[-1] == "\n"]
    ends = [
        (float(at), float(episode_return))
        for at, episode_return in entries
        if episode_return != "nan"
    ]
    not_reached = {"seconds": time.time() - float(entries[0][0]), "return": -2000.0}
    for last in range(PENDULUM_WINDOW, len(ends) + 1):
        mean = statistics.fmean(
            episode_return for _, episode_return in ends[last - PENDULUM_WINDOW : last]
        )
        if mean >= PENDULUM_GOAL:
            return {"seconds": ends[last - 1][0] - float(entries[0][0]), "return": mean}
    return not_reached


def outpace_pendulum(seed: int) -> dict:
    import outpace

    with tempfile.TemporaryDirectory() as folder:
        log = f"{folder}/log"

        def stop_at_the_goal(update: outpace.Update) -> None:
            if _progress(log)["return"] >= PENDULUM_GOAL:
                update.stop()

        run = outpace.train(
            _TimedPendulum, env_arg={"log": log}, algo="sac", steps=PENDULUM_STEPS, seed=seed,
            callback=stop_at_the_goal, out=f"{folder}/run", quiet=True,
        )  # fmt: skip
        return _progress(log) | {"steps": run.steps}


def sb3_pendulum(seed: int, threads: int, steps: int = PENDULUM_STEPS) -> dict:
    """Use the settings of RL Baselines3 Zoo: SB3's defaults, except for the learning rate."""
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        log = f"{folder}/log"
        model = SAC("MlpPolicy", _TimedPendulum(log), learning_rate=1e-3, seed=seed, device="cpu")
        model.learn(
            steps, lambda *_: model.num_timesteps % 200 or _progress(log)["return"] < PENDULUM_GOAL
        )
        return _progress(log) | {"steps": model.num_timesteps}


def sb3_cheetah(seed: int) -> dict:
    """Use SB3's defaults. The zoo's only change is to wait 10,000 steps before learning."""
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    model, began = SAC("MlpPolicy", "HalfCheetah-v5", seed=seed, device="cpu"), time.perf_counter()
    model.learn(30_000)
    seconds = time.perf_counter() - began
    mean_return = statistics.fmean(episode["r"] for episode in model.ep_info_buffer)
    evaluated = float(evaluate_policy(model, model.get_env(), EPISODES)[0])
    return {"return": mean_return, "evaluated": evaluated, "seconds": seconds}
