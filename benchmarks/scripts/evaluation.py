"""Cause: SB3's EvalCallback runs more often than the policy is updated.

Fix: evaluate ten times less often.
"""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.scripts import sb3, stopwatch


def main():
    options = stopwatch.options(steps=18_432, cured_steps=34_816)
    torch.set_num_threads(1)
    envs = make_vec_env("Pendulum-v1", 16)
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=512, n_epochs=4, seed=0, device="cpu")
    callback = EvalCallback(
        make_vec_env("Pendulum-v1", seed=1),
        n_eval_episodes=2,
        eval_freq=720 if options.cured else 72,
        verbose=0,
    )
    sb3.learn(model, options, callback)


if __name__ == "__main__":
    main()
