"""No cause: Gymnasium's CartPole in its three wrappers, for the CPU time that a step costs."""

import json
import time

import gymnasium

from benchmarks.scripts import stopwatch


def main():
    options = stopwatch.options(steps=100_000, cured_steps=100_000)
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    began = time.process_time()  # Of all threads, so the profiler's own too.
    for step in range(options.steps):
        _, _, terminated, truncated, _ = env.step(step % 2)
        if terminated or truncated:
            env.reset()
    cpu = time.process_time() - began
    options.truth.write_text(json.dumps({"steps": options.steps, "cpu": cpu}))


if __name__ == "__main__":
    main()
