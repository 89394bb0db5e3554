"""No cause: SB3's PPO on CartPole with its defaults, for the time that profiling costs."""

import json
import time

from stable_baselines3 import PPO

from benchmarks.scripts import stopwatch


def main():
    options = stopwatch.options(steps=8192, cured_steps=8192)
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    began = time.perf_counter()
    model.learn(options.steps)
    seconds = time.perf_counter() - began
    options.truth.write_text(json.dumps({"steps": model.num_timesteps, "seconds": seconds}))


if __name__ == "__main__":
    main()
