"""The sides of Stable-Baselines3 and of SBX, which has SB3's interface and runs on JAX."""

import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks.peers.side import TrialSetup


def train(setup: TrialSetup) -> None:
    task, env_fns = setup.task, [setup.prepared_env] * setup.task.envs
    torch.set_num_threads(task.threads)
    is_parallel = task.is_slow_env and task.envs > 1
    envs = SubprocVecEnv(env_fns, start_method="fork") if is_parallel else DummyVecEnv(env_fns)
    if setup.side == "sbx":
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
    if task.normalizes:
        envs = VecNormalize(envs, gamma=task.gamma)
    if setup.row == "cheetah":  # The rest of the zoo's settings.
        settings |= {"clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.58096}
        network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}
        settings["policy_kwargs"] |= network
    policy = "CnnPolicy" if task.has_images else "MlpPolicy"
    PPO(policy, envs, seed=setup.seed, device="cpu", **settings).learn(10**9)


if __name__ == "__main__":
    train(TrialSetup.from_argv())
