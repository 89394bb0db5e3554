"""Cause: the one simulator stands idle during updates, which take as long as collecting.

Fix: update on a second thread while collecting.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.scripts import ppo, stopwatch
from benchmarks.workloads import Camera

HORIZON = 32


def collect(env, agent, frame):
    rollout = []
    for _ in range(HORIZON):
        with stopwatch.inference:
            actions, log_probs, values = agent.act(frame)
            action = actions[0].clip(-1, 1)
        with stopwatch.env:
            observation, reward, terminated, truncated, _ = env.step(action)
        rollout.append((frame, actions, log_probs, values, [reward], [terminated or truncated]))
        if terminated or truncated:
            with stopwatch.reset:
                observation, _ = env.reset()
        frame = observation["camera"][None]
    return rollout, frame


def train(env, learner, updates):
    frame = env.reset(seed=0)[0]["camera"][None]
    for _ in range(updates):
        rollout, frame = collect(env, learner.agent, frame)
        with stopwatch.learning:
            learner.update(rollout, frame)


def train_overlapped(env, learner, updates):
    actor = copy.deepcopy(learner.agent)
    rollout, frame = collect(env, actor, env.reset(seed=0)[0]["camera"][None])
    with ThreadPoolExecutor(1) as thread:
        for remaining in reversed(range(updates)):
            update = thread.submit(learner.update, rollout, frame)
            if remaining:
                rollout, frame = collect(env, actor, frame)
            with stopwatch.learning:
                update.result()
                actor.load_state_dict(learner.agent.state_dict())


def main():
    options = stopwatch.options(steps=160, cured_steps=384)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent = ppo.Agent(ppo.Cnn(96, 32, 512), 512, 2, continuous=True)
    learner = ppo.Learner(agent, minibatch=HORIZON // 4)
    env, updates = Camera(), max(1, options.steps // HORIZON)
    (train_overlapped if options.cured else train)(env, learner, updates)
    stopwatch.finish(updates * HORIZON, options.truth)
    env.close()


if __name__ == "__main__":
    main()
