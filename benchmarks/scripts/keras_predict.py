"""Cause: a Keras DQN calls `model.predict`, which sets up a whole input pipeline, at each step.

Fix: `predict_on_batch`.
"""

import functools
import random
from collections import deque

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from benchmarks.scripts import stopwatch

BATCH, GAMMA, EPSILON, LEARN_EVERY = 32, 0.99, 0.1, 8


def replay(model, buffer):
    batch = random.choices(buffer, k=BATCH)
    observations, actions, rewards, next_obs, ended = map(np.array, zip(*batch, strict=True))
    targets = np.array(model.predict_on_batch(observations))
    best = model.predict_on_batch(next_obs).max(1)
    targets[np.arange(BATCH), actions] = rewards + GAMMA * best * ~ended
    model.train_on_batch(observations, targets)


def main():
    options = stopwatch.options(steps=56, cured_steps=2000)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    q_values = (
        model.predict_on_batch if options.cured else functools.partial(model.predict, verbose=0)
    )
    env, buffer = gymnasium.make("CartPole-v1"), deque(maxlen=10_000)
    observation, _ = env.reset(seed=0)
    # The first calls trace graphs, which is start-up and not training.
    replay(model, [(observation, 0, 0.0, observation, True)])
    q_values(observation[None])
    for step in range(1, options.steps + 1):
        with stopwatch.inference:
            greedy = int(q_values(observation[None]).argmax())
            action = random.randrange(2) if random.random() < EPSILON else greedy
        with stopwatch.env:
            next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.append((observation, action, reward, next_obs, terminated))
        observation = next_obs
        if terminated or truncated:
            with stopwatch.reset:
                observation, _ = env.reset()
        if step % LEARN_EVERY == 0:
            with stopwatch.learning:
                replay(model, buffer)
    stopwatch.finish(options.steps, options.truth)
    env.close()


if __name__ == "__main__":
    main()
