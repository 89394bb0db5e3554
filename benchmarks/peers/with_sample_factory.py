"""Sample Factory's side: serial and batched for fast envs, asynchronous for slow ones."""

from functools import partial

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from gymnasium.wrappers import ClipAction
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.envs.env_wrappers import PixelFormatChwWrapper
from sample_factory.train import run_rl

from benchmarks.peers.side import TrialSetup


def make_env(setup: TrialSetup, *_, **__):
    env = setup.prepared_env()
    if isinstance(env.action_space, Box):  # Sample Factory leaves clipping to the env.
        env = ClipAction(env)
    elif isinstance(env.action_space, MultiDiscrete):
        env.action_space = Tuple([Discrete(count) for count in env.action_space.nvec])
    return PixelFormatChwWrapper(env) if setup.task.has_images else env


def train(setup: TrialSetup) -> None:
    task = setup.task
    torch.set_num_threads(task.threads)
    register_env("task", partial(make_env, setup))
    settings = {
        "env": "task",
        "train_dir": setup.folder,
        "seed": setup.seed,
        "device": "cpu",
        "serial_mode": not task.is_slow_env,
        "async_rl": task.is_slow_env,
        "batched_sampling": not (task.is_slow_env or task.has_images),
        "num_workers": task.envs if task.is_slow_env else 1,
        "num_envs_per_worker": 1 if task.is_slow_env else task.envs,
        "worker_num_splits": 1,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
        "rollout": min(64, task.rollout_steps // task.envs),
        "batch_size": task.minibatch,
        "num_batches_per_epoch": task.rollout_steps // task.minibatch,
        "num_epochs": task.epochs,
        "learning_rate": task.learning_rate,
        "gamma": task.gamma,
        "gae_lambda": task.gae_lambda,
        "exploration_loss_coeff": task.entropy,
        "ppo_clip_ratio": 0.2,
        "adaptive_stddev": False,
        "use_rnn": False,
        "recurrence": 1,
        "actor_critic_share_weights": task.has_images,
        "nonlinearity": "relu" if task.has_images else "tanh",
        "encoder_conv_architecture": "convnet_atari",
        "obs_scale": 255.0 if task.has_images else 1.0,
    }
    arguments = [f"--{key}={value}" for key, value in settings.items()]
    arguments += ["--encoder_mlp_layers", *map(str, task.hidden)]
    run_rl(parse_full_cfg(parse_sf_args(arguments)[0], arguments))


if __name__ == "__main__":
    train(TrialSetup.from_argv())
