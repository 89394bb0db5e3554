"""Cause: PyTorch has 16 threads for each core, as when a container counts its host's cores.

Fix: one thread.
"""

import os

import torch

from benchmarks.scripts import ppo, stopwatch


def main():
    options = stopwatch.options(steps=10_240, cured_steps=24_576)
    torch.set_num_threads(1 if options.cured else 16 * os.cpu_count())
    torch.manual_seed(0)
    envs = ppo.cartpoles(16)
    learner = ppo.Learner(ppo.Agent(ppo.mlp(4, 128), 128, 2), minibatch=512)
    stopwatch.finish(ppo.train(envs, learner, options.steps, horizon=64), options.truth)
    envs.close()


if __name__ == "__main__":
    main()
