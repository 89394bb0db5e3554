"""Cause: 16 workers with uneven steps move in lock-step, so each round waits for the slowest.

Fix: serve whichever workers are ready.
"""

import multiprocessing
from multiprocessing.connection import wait

import numpy as np
import torch

from benchmarks.scripts import ppo, stopwatch
from benchmarks.workloads import Straggler

NUM_ENVS, BATCH = 16, 256


def work(pipe, seed):
    env = Straggler()
    pipe.send(env.reset(seed=seed)[0])
    while (action := pipe.recv()) is not None:
        observation, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
        pipe.send((observation, reward))


def train(pipes, learner, steps, lock_step):
    latest = {pipe: pipe.recv() for pipe in pipes}
    ready, in_flight, rows, taken = pipes, {}, [], 0
    while taken < steps:
        with stopwatch.inference:
            observations = np.stack([latest[pipe] for pipe in ready])
            actions, log_probs, values = learner.agent.act(observations)
        for pipe, *row in zip(ready, observations, actions, log_probs, values, strict=True):
            in_flight[pipe] = row
        with stopwatch.ipc:
            for pipe, action in zip(ready, actions.tolist(), strict=True):
                pipe.send(action)
            ready = pipes if lock_step else wait(pipes)
            replies = [pipe.recv() for pipe in ready]
        for pipe, (observation, reward) in zip(ready, replies, strict=True):
            latest[pipe] = observation
            # An action has no effect on later steps, so each row stands alone.
            rows.append((*in_flight.pop(pipe), reward, True))
        taken += len(ready)
        if len(rows) >= BATCH:
            with stopwatch.learning:
                columns = [np.array(column) for column in zip(*rows[:BATCH], strict=True)]
                learner.update([columns], columns[0])
            del rows[:BATCH]
    return taken


def main():
    options = stopwatch.options(steps=1024, cured_steps=1280)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pipes, workers = [], []
    for seed in range(NUM_ENVS):
        ours, theirs = multiprocessing.Pipe()
        pipes.append(ours)
        workers.append(multiprocessing.Process(target=work, args=(theirs, seed), daemon=True))
        workers[-1].start()
    learner = ppo.Learner(ppo.Agent(ppo.mlp(8), 64, 2), minibatch=BATCH)
    stopwatch.finish(train(pipes, learner, options.steps, not options.cured), options.truth)
    for pipe in pipes:
        pipe.send(None)
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
