"""Step one env in another process through each side's own vector env, with no learning."""

import gymnasium
import numpy as np

from benchmarks.peers.side import TrialSetup


def vector_env(setup: TrialSetup):
    """Make the side's vector env. It returns a view of shared memory where the side offers one."""
    if setup.side == "outpace":
        import outpace

        return outpace.vector([setup.plain_env], copy=False)
    if setup.side == "sb3":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        return SubprocVecEnv([setup.plain_env], start_method="fork")
    if setup.side == "pufferlib":
        from pufferlib import emulation, vector

        def make(buf=None, seed=0):
            return emulation.GymnasiumPufferEnv(setup.plain_env(), buf=buf)

        return vector.make(make, backend="Multiprocessing", num_workers=1)
    return gymnasium.vector.AsyncVectorEnv([setup.plain_env], copy=False)  # As RLlib does.


if __name__ == "__main__":
    envs, actions = vector_env(TrialSetup.from_argv()), np.zeros(1, np.int64)
    envs.reset()
    while True:
        envs.step(actions)
