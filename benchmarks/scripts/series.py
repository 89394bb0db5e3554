"""Cause: eight envs that each wait 5 ms a step take turns in SB3's DummyVecEnv.

Fix: SubprocVecEnv.
"""

import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.scripts import sb3, stopwatch
from benchmarks.workloads import Target


class RemoteTarget(Target):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


def main():
    options = stopwatch.options(steps=1024, cured_steps=2048)
    torch.set_num_threads(1)
    if options.cured:
        start = {"start_method": "fork"}
        envs = make_vec_env(RemoteTarget, 8, vec_env_cls=SubprocVecEnv, vec_env_kwargs=start)
    else:
        envs = make_vec_env(RemoteTarget, 8)
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, n_epochs=4, seed=0, device="cpu")
    sb3.learn(model, options)


if __name__ == "__main__":
    main()
