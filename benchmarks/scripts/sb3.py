"""Running Stable-Baselines3's PPO against the stopwatch."""

from stable_baselines3 import PPO
from stable_baselines3.common import on_policy_algorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.scripts import stopwatch


def time_envs():
    stopwatch.env.wrap(DummyVecEnv, "step_wait", then=stopwatch.other)
    stopwatch.reset.wrap(Monitor, "reset")
    stopwatch.ipc.wrap(SubprocVecEnv, "step_async")
    stopwatch.ipc.wrap(SubprocVecEnv, "step_wait", then=stopwatch.other)


def learn(model, options, callback=None):
    time_envs()
    # No one function holds all of acting: it runs from this conversion to the env's step.
    stopwatch.inference.wrap(on_policy_algorithm, "obs_as_tensor", then=stopwatch.inference)
    stopwatch.inference.wrap(BasePolicy, "predict")
    stopwatch.inference.wrap(ActorCriticPolicy, "predict_values")
    stopwatch.learning.wrap(RolloutBuffer, "compute_returns_and_advantage", then=stopwatch.other)
    stopwatch.learning.wrap(PPO, "train")
    model.set_logger(Logger(None, []))  # The default one leaves an empty folder behind.
    model.learn(options.steps, callback)
    stopwatch.finish(model.num_timesteps, options.truth)
    model.env.close()
