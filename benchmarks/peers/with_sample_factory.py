"""Sample Factory's side: serial and batched for quick envs, asynchronous for those that wait."""

from functools import partial

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from gymnasium.wrappers import ClipAction
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.envs.env_wrappers import PixelFormatChwWrapper
from sample_factory.train import run_rl

from benchmarks.peers.side import Orders


def make_env(orders: Orders, *_, **__):
    env = orders.prepared_env()
    if isinstance(env.action_space, Box):  # It leaves clipping to the env.
        env = ClipAction(env)
    elif isinstance(env.action_space, MultiDiscrete):
        env.action_space = Tuple([Discrete(count) for count in env.action_space.nvec])
    return PixelFormatChwWrapper(env) if orders.task.has_images else env


def train(orders: Orders) -> None:
    task = orders.task
    torch.set_num_threads(task.threads)
    register_env("task", partial(make_env, orders))
    settings = {
        "env": "task",
        "train_dir": orders.folder,
        "seed": orders.seed,
        "device": "cpu",
        "serial_mode": not task.waits,
        "async_rl": task.waits,
        "batched_sampling": not (task.waits or task.has_images),
        "num_workers": task.envs if task.waits else 1,
        "num_envs_per_worker": 1 if task.waits else task.envs,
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
    train(Orders.received())
