"""No cause: Gymnasium's CartPole in its three wrappers, for the CPU time that a step costs."""

import gymnasium

from benchmarks.scripts import stopwatch


def play(steps):
    for step in range(steps):
        _, _, terminated, truncated, _ = env.step(step % 2)
        if terminated or truncated:
            env.reset()


if __name__ == "__main__":
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    stopwatch.run_when_signalled(play, 100_000)
