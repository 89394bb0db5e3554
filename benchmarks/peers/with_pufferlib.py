"""PufferLib's side. The user supplies the network, and this one matches the other sides'."""

import sys
from itertools import pairwise

import pufferlib.emulation
import pufferlib.pufferl
import pufferlib.vector
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import nn

from benchmarks.peers.side import TrialSetup
from benchmarks.peers.tasks import Task


class Policy(nn.Module):
    def __init__(self, task: Task, observations: Box, actions) -> None:
        super().__init__()
        self.has_images = task.has_images
        self.branches = list(actions.nvec) if isinstance(actions, MultiDiscrete) else None
        is_box = isinstance(actions, Box)
        outputs = actions.shape[0] if is_box else sum(self.branches or [actions.n])
        self.log_std = nn.Parameter(torch.zeros(outputs)) if is_box else None
        self.shared = _nature_cnn(observations.shape[0]) if task.has_images else nn.Identity()
        sizes = (512,) if task.has_images else (observations.shape[0], *task.hidden)
        self.actor, self.critic = _mlp(sizes, outputs, 0.01), _mlp(sizes, 1, 1.0)

    def forward(self, observations, state=None):
        if self.has_images:
            observations = observations.permute(0, 3, 1, 2) / 255
        features = self.shared(observations)
        choice = self.actor(features)
        if self.log_std is not None:
            choice = torch.distributions.Normal(choice, self.log_std.exp(), validate_args=False)
        return choice.split(self.branches, 1) if self.branches else choice, self.critic(features)

    forward_eval = forward


def _mlp(sizes: tuple[int, ...], outputs: int, last_gain: float) -> nn.Module:
    init = pufferlib.pytorch.layer_init
    hidden = [part for n, m in pairwise(sizes) for part in (init(nn.Linear(n, m)), nn.Tanh())]
    return nn.Sequential(*hidden, init(nn.Linear(sizes[-1], outputs), last_gain))


def _nature_cnn(side: int) -> nn.Module:
    layers = []
    for inputs, outputs, kernel, stride in (3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
        layers += [
            pufferlib.pytorch.layer_init(nn.Conv2d(inputs, outputs, kernel, stride)),
            nn.ReLU(),
        ]
        side = (side - kernel) // stride + 1
    last = pufferlib.pytorch.layer_init(nn.Linear(64 * side * side, 512))
    return nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())


def train(setup: TrialSetup) -> None:
    task = setup.task
    torch.set_num_threads(task.threads)
    torch.manual_seed(setup.seed)

    def make(buf=None, seed=0):
        return pufferlib.emulation.GymnasiumPufferEnv(setup.prepared_env(), buf=buf)

    pool = {"backend": "Serial"}
    if task.is_slow_env and task.envs > 1:  # The pool steps whichever envs are ready.
        pool = {"backend": "Multiprocessing", "num_workers": task.envs, "batch_size": 1}
        pool["overwork"] = True
    envs = pufferlib.vector.make(make, num_envs=task.envs, **pool)
    del sys.argv[1:]  # PufferLib would parse them as its own options.
    config = pufferlib.pufferl.load_config("default")["train"] | {
        "env": "task",
        "data_dir": setup.folder,
        "seed": 1000 * setup.seed,
        "device": "cpu",
        "use_rnn": False,
        "optimizer": "adam",
        "adam_beta1": 0.9,
        "total_timesteps": 10**9,
        "batch_size": task.rollout_steps,
        "bptt_horizon": min(64, task.rollout_steps // task.envs),
        "minibatch_size": task.minibatch,
        "update_epochs": task.epochs,
        "learning_rate": task.learning_rate,
        "gamma": task.gamma,
        "gae_lambda": task.gae_lambda,
        "ent_coef": task.entropy,
    }
    policy = Policy(task, envs.single_observation_space, envs.single_action_space)
    trainer = pufferlib.pufferl.PuffeRL(config, envs, policy)
    while True:
        trainer.evaluate()
        trainer.train()


if __name__ == "__main__":
    train(TrialSetup.from_argv())
