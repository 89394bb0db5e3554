"""A small hand-written PPO, and its loop over a Gymnasium vector env."""

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from benchmarks.scripts import stopwatch

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def mlp(inputs, width=64):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())


class Cnn(nn.Module):
    def __init__(self, side, channels, width):
        super().__init__()
        convolutions = nn.Sequential(
            nn.Conv2d(3, channels, 8, 4),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 4, 2),
            nn.ReLU(),
            nn.Conv2d(2 * channels, 2 * channels, 3),
            nn.ReLU(),
            nn.Flatten(),
        )
        features = (((side - 8) // 4 + 1 - 4) // 2 + 1 - 2) ** 2 * 2 * channels
        self.layers = nn.Sequential(convolutions, nn.Linear(features, width), nn.ReLU())

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2) / 255)


class Agent(nn.Module):
    def __init__(self, body, width, actions, continuous=False):
        super().__init__()
        self.body, self.actor, self.critic = body, nn.Linear(width, actions), nn.Linear(width, 1)
        self.log_std = nn.Parameter(torch.zeros(actions)) if continuous else None

    def forward(self, observations):
        features = self.body(observations)
        outputs, values = self.actor(features), self.critic(features).squeeze(1)
        if self.log_std is None:
            return Categorical(logits=outputs), values
        return Independent(Normal(outputs, self.log_std.exp()), 1), values

    @torch.no_grad()
    def act(self, observations):
        distribution, values = self(torch.tensor(observations))
        actions = distribution.sample()
        return actions.numpy(), distribution.log_prob(actions).numpy(), values.numpy()


class Learner:
    def __init__(self, agent, minibatch, epochs=4):
        self.agent, self.minibatch, self.epochs = agent, minibatch, epochs
        self.optimizer = torch.optim.Adam(agent.parameters(), 3e-4)

    def update(self, rollout, last_observations):
        """A row of `rollout` is (observations, actions, log_probs, values, rewards, dones)."""
        observations, actions, log_probs, values, rewards, dones = map(
            np.array, zip(*rollout, strict=True)
        )
        with torch.no_grad():
            next_values = self.agent(torch.tensor(last_observations))[1].numpy()
        advantages, gae = np.zeros_like(values), 0.0
        for t in reversed(range(len(rollout))):
            future = GAMMA * ~dones[t] * (next_values + LAMBDA * gae)
            advantages[t] = gae = rewards[t] + future - values[t]
            next_values = values[t]
        columns = (observations, actions, log_probs, advantages, advantages + values)
        columns = [torch.from_numpy(column).flatten(0, 1) for column in columns]
        for _ in range(self.epochs):
            for rows in torch.randperm(values.size).split(self.minibatch):
                self.descend(*(column[rows] for column in columns))

    def descend(self, observations, actions, log_probs, advantages, returns):
        distribution, values = self.agent(observations)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (distribution.log_prob(actions) - log_probs).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = 0.5 * (values - returns).square() - surrogate - 0.01 * distribution.entropy()
        self.optimizer.zero_grad()
        loss.mean().backward()
        nn.utils.clip_grad_norm_(self.agent.parameters(), 0.5)
        self.optimizer.step()


def cartpoles(num_envs, kind=SyncVectorEnv):
    stopwatch.reset.wrap(TimeLimit, "reset")
    env_fns = [lambda: gymnasium.make("CartPole-v1")] * num_envs
    return kind(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)


def train(envs, learner, steps, horizon, after_step=None):
    """Return the number of steps taken. `after_step` is given the count of vector steps."""
    stepping = stopwatch.env if isinstance(envs, SyncVectorEnv) else stopwatch.ipc
    observations, _ = envs.reset(seed=0)
    count = 0
    while count * envs.num_envs < steps:
        rollout = []
        for _ in range(horizon):
            with stopwatch.inference:
                actions, log_probs, values = learner.agent.act(observations)
            with stepping:
                next_obs, rewards, terminated, truncated, _ = envs.step(actions)
            dones = terminated | truncated
            rollout.append((observations, actions, log_probs, values, rewards, dones))
            observations = next_obs
            count += 1
            if after_step is not None:
                after_step(count)
        with stopwatch.learning:
            learner.update(rollout, observations)
    return count * envs.num_envs
