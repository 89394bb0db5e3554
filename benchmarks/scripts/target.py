"""Cause: SB3's PPO has one env, so the network is called for one observation at a time.

Fix: 16 envs in a DummyVecEnv, with the same steps for an update.
"""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.scripts import sb3, stopwatch
from benchmarks.workloads import Target


def main():
    options = stopwatch.options(steps=10_240, cured_steps=30_720)
    torch.set_num_threads(1)
    num_envs, rollout = 16 if options.cured else 1, min(10_240, options.steps)
    model = PPO(
        "MlpPolicy",
        make_vec_env(Target, num_envs),
        n_steps=rollout // num_envs,
        batch_size=min(1024, rollout),
        n_epochs=3,
        policy_kwargs={"net_arch": [128, 128]},
        seed=0,
        device="cpu",
    )
    sb3.learn(model, options)


if __name__ == "__main__":
    main()
