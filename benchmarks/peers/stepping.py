"""Step a copy in another process through each side's own vector env, with nothing learning."""

import gymnasium
import numpy as np

from benchmarks.peers.side import Orders

SIDES = ("outpace", "sb3", "pufferlib", "rllib")  # SBX uses SB3's, and Sample Factory has none.


def vector_env(orders: Orders):
    """Where a side can hand over a view of shared memory and not a copy, it does."""
    if orders.side == "outpace":
        import outpace

        return outpace.vector([orders.plain_env], copy=False)
    if orders.side == "sb3":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        return SubprocVecEnv([orders.plain_env], start_method="fork")
    if orders.side == "pufferlib":
        from pufferlib import emulation, vector

        def make(buf=None, seed=0):
            return emulation.GymnasiumPufferEnv(orders.plain_env(), buf=buf)

        return vector.make(make, backend="Multiprocessing", num_workers=1)
    return gymnasium.vector.AsyncVectorEnv([orders.plain_env], copy=False)  # As RLlib does.


if __name__ == "__main__":
    envs, actions = vector_env(Orders.received()), np.zeros(1, np.int64)
    envs.reset()
    while True:
        envs.step(actions)
