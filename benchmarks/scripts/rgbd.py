"""Cause: SB3's SubprocVecEnv sends large images through pipes, for a step that is nearly free.

Fix: DummyVecEnv.
"""

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.scripts import sb3, stopwatch
from benchmarks.workloads import Rgbd

NUM_ENVS = 2


def main():
    options = stopwatch.options(steps=1500, cured_steps=4000)
    envs = make_vec_env(Rgbd, NUM_ENVS, vec_env_cls=DummyVecEnv if options.cured else SubprocVecEnv)
    sb3.time_envs()
    rng, rounds = np.random.default_rng(0), options.steps // NUM_ENVS
    envs.reset()
    for _ in range(rounds):
        envs.step(rng.integers(envs.action_space.n, size=NUM_ENVS))
    stopwatch.finish(rounds * NUM_ENVS, options.truth)
    envs.close()


if __name__ == "__main__":
    main()
