"""Cause: CartPole in an AsyncVectorEnv, where a round trip costs far more than the step.

Fix: SyncVectorEnv.
"""

import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks.scripts import ppo, stopwatch


def main():
    options = stopwatch.options(steps=15_360, cured_steps=25_600)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    envs = ppo.cartpoles(16, SyncVectorEnv if options.cured else AsyncVectorEnv)
    learner = ppo.Learner(ppo.Agent(ppo.mlp(4), 64, 2), minibatch=512)
    stopwatch.finish(ppo.train(envs, learner, options.steps, horizon=64), options.truth)
    envs.close()


if __name__ == "__main__":
    main()
