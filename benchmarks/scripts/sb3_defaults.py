"""No cause: SB3's PPO on CartPole with its defaults, for the time that profiling costs."""

import sys

from stable_baselines3 import PPO

from benchmarks.scripts import stopwatch

if __name__ == "__main__":
    stopwatch.run_when_signalled(
        PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn, int(sys.argv[1])
    )
