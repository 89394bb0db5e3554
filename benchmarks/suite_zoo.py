"""SB3's PPO on six of the suite's tasks, with the settings that RL Baselines3 Zoo has for each."""

import os

from benchmarks import trials
from benchmarks.suite_tasks import TASKS

# For each task: the env instances, the steps, whether to normalise, and PPO's settings.
SETTINGS = {
    "CartPole": (8, 100_000, False, trials.ZOO_CARTPOLE),
    "MountainCar": (16, 1_000_000, True, {"n_steps": 16, "n_epochs": 4, "gae_lambda": 0.98}),
    "MountainCarContinuous": (
        1, 20_000, True,
        {"n_steps": 8, "batch_size": 256, "gamma": 0.9999, "gae_lambda": 0.9, "clip_range": 0.1,
         "learning_rate": 7.77e-5, "ent_coef": 0.00429, "vf_coef": 0.19, "max_grad_norm": 5,
         "use_sde": True, "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False}},
    ),
    "Pendulum": (
        4, 100_000, False,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3,
         "use_sde": True, "sde_sample_freq": 4},
    ),
    "LunarLander": (
        16, 1_000_000, False,
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "Swimmer": (
        4, 1_000_000, True,
        {"n_steps": 1024, "batch_size": 256, "gamma": 0.9999, "gae_lambda": 0.98,
         "learning_rate": 6e-4},
    ),
}  # fmt: skip


def train_to_the_target(task: str, seed: int, core: int) -> dict:
    """Stop at the target. Otherwise the zoo's whole budget counts, as if it had been reached."""
    os.sched_setaffinity(0, {core})
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    count, steps, normalizes, settings = SETTINGS[task]
    envs = make_vec_env(TASKS[task].env, count, seed)
    envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99)) if normalizes else envs
    run = trials.sb3(envs, seed, 1, steps, TASKS[task].target, settings)
    return run | {"seconds": round(run["seconds"], 1)}
