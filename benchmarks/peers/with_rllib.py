"""RLlib's side: PPO with its sampler in the driver, which is fastest on few cores."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from benchmarks.peers.side import TrialSetup
from benchmarks.scripts.loopback import confine_ray

_NATURE_CNN = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]


def make_env(setup: TrialSetup) -> gymnasium.Env:
    env = setup.prepared_env()
    if not setup.task.has_images:
        return env
    floats = Box(0.0, 1.0, env.observation_space.shape)
    return gymnasium.wrappers.TransformObservation(env, lambda x: x / np.float32(255), floats)


def train(setup: TrialSetup) -> None:
    task, confined = setup.task, confine_ray()

    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune import register_env

    torch.set_num_threads(task.threads)
    ray.init(**confined)
    register_env("task", lambda _: make_env(setup))
    network = {"fcnet_hiddens": list(task.hidden), "vf_share_layers": False}
    if task.has_images:
        network = {
            "conv_filters": _NATURE_CNN,
            "head_fcnet_hiddens": [512],
            "vf_share_layers": True,
        }
    modes = gymnasium.VectorizeMode
    config = (
        PPOConfig()
        .environment("task", disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=task.envs,
            gym_env_vectorize_mode=modes.ASYNC
            if task.is_slow_env and task.envs > 1
            else modes.SYNC,
        )
        .rl_module(model_config=network | {"free_log_std": task.workload in ("target", "bandit")})
        .training(
            train_batch_size_per_learner=task.rollout_steps,
            minibatch_size=task.minibatch,
            num_epochs=task.epochs,
            lr=task.learning_rate,
            gamma=task.gamma,
            lambda_=task.gae_lambda,
            entropy_coeff=task.entropy,
            clip_param=0.2,
            use_kl_loss=False,
            vf_clip_param=1e6,
        )
        .debugging(seed=setup.seed)
    )
    algorithm = config.build_algo()
    while True:
        algorithm.train()


if __name__ == "__main__":
    train(TrialSetup.from_argv())
