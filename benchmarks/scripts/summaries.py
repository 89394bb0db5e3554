"""Cause: a histogram of each layer goes to TensorBoard, and is flushed, at each step.

Fix: write them at one step in 200.
"""

import tempfile

import torch
from torch.utils.tensorboard import SummaryWriter

from benchmarks.scripts import ppo, stopwatch


def main():
    options = stopwatch.options(steps=5120, cured_steps=32_768)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    envs, agent = ppo.cartpoles(16), ppo.Agent(ppo.mlp(4), 64, 2)
    learner, every = ppo.Learner(agent, minibatch=512), 200 if options.cured else 1
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:

        def after_step(count):
            if count % every == 0:
                for name, weights in agent.named_parameters():
                    if name.endswith("weight"):
                        writer.add_histogram(name, weights, count)
                writer.flush()

        steps = ppo.train(envs, learner, options.steps, horizon=64, after_step=after_step)
        stopwatch.finish(steps, options.truth)
    envs.close()


if __name__ == "__main__":
    main()
