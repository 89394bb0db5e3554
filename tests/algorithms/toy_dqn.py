"""A small DQN: an off-policy algorithm with its own action head, for docs/extending.md.

Its network predicts costs, which are negative Q-values. So any code that bypassed the head, and
took the largest output, would pick the worst action.
"""

import copy

import numpy as np
import torch

from outpace.config.algorithms import Algorithm
from outpace.nn.heads import Layout
from outpace.nn.pytorch import TorchNetwork

TEMPERATURE = 0.1

ALGORITHM = Algorithm(
    title="Toy DQN",
    head=f"{__name__}:BoltzmannHead",
    learning=f"{__name__}:DQN",
    settings=("minibatch", "update_ratio", "replay_size", "learning_starts", "target_rate"),
    defaults=lambda spec, given: {
        "hidden": (32,),
        "learning_rate": 0.01,
        "rollout_steps": 32,
        "minibatch": 32,
        "learning_starts": 64,
    },
    min_steps_per_env=2,
    update_ratios=lambda spec: (0.125, 0.125),
    check_actions=lambda spec: (
        None if spec.action_size == len(spec.branches) == 1 else "Toy DQN needs one Discrete action"
    ),
    search_space={"target_rate": (0.01, 0.1)},
)


class BoltzmannHead:
    value_needs_mask = True

    def __init__(self, spec):
        self.layout = Layout(outputs=spec.branches[0], has_critic=False)

    def act(self, outputs, rollout, start, sampler):
        sampler.sample(-outputs / TEMPERATURE, rollout, start)

    def value(self, features, actor, critic, invalid_actions):
        return np.where(invalid_actions, -np.inf, -actor(features)).max(axis=1)

    def export(self, log_std, outputs, allowed, sample):
        return None, -outputs / TEMPERATURE


class DQN:
    metrics = ("value_loss",)
    largest_value = 1.0
    priority_exponent = 0.0

    def __init__(self, network, device, seed):
        self.net = self.online = TorchNetwork(network, device, seed)
        self.target = copy.deepcopy(self.net)
        self.extra = torch.nn.Module()

    def noise(self, rows, rng):
        return np.zeros(0, np.float32)

    def backward(self, batch):
        with torch.no_grad():
            next_q = -self.target.outputs(self.target.encode(batch.next_obs))
            next_value = next_q.masked_fill(batch.next_invalid_actions, -torch.inf).amax(1)
        q = -self.net.outputs(self.net.encode(batch.obs)).gather(1, batch.action.long())[:, 0]
        errors = (q - batch.reward - batch.discount * next_value).square()
        loss = batch.weight @ errors
        loss.backward()
        return [loss], errors

    def exploration_weights(self, weights, rng):
        return {}
