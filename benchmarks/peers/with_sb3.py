"""The sides of Stable-Baselines3 and of SBX, which has its interface on JAX."""

import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks.peers.side import Orders


def train(orders: Orders) -> None:
    task, makers = orders.task, [orders.prepared_env] * orders.task.envs
    torch.set_num_threads(task.threads)
    is_parallel = task.waits and task.envs > 1
    envs = SubprocVecEnv(makers, start_method="fork") if is_parallel else DummyVecEnv(makers)
    if orders.side == "sbx":
        from sbx import PPO  # After the fork, since JAX starts threads.
    else:
        from stable_baselines3 import PPO
    settings = {
        "n_steps": task.rollout_steps // task.envs,
        "batch_size": task.minibatch,
        "n_epochs": task.epochs,
        "learning_rate": task.learning_rate,
        "gamma": task.gamma,
        "gae_lambda": task.gae_lambda,
        "ent_coef": task.entropy,
        "policy_kwargs": {} if task.has_images else {"net_arch": list(task.hidden)},
    }
    if orders.row == "cheetah":  # The rest of the zoo's settings.
        envs = VecNormalize(envs, gamma=task.gamma)
        settings |= {"clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.58096}
        network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}
        settings["policy_kwargs"] |= network
    policy = "CnnPolicy" if task.has_images else "MlpPolicy"
    PPO(policy, envs, seed=orders.seed, device="cpu", **settings).learn(10**9)


if __name__ == "__main__":
    train(Orders.received())
