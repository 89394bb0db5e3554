"""SAC's networks and loss, with an automatically tuned temperature."""

from __future__ import annotations

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from outpace.algorithms.off_policy_torch import Transitions
from outpace.algorithms.sac import INITIAL_TEMPERATURE, LARGEST_VALUE, METRICS, TARGET_ENTROPY
from outpace.algorithms.sac.head import mean_and_log_std
from outpace.nn.distribution import HALF_LOG_TAU
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array


class SAC:
    metrics: tuple[str, ...] = METRICS
    largest_value = LARGEST_VALUE
    priority_exponent = 0.0

    def __init__(self, network: NetworkSpec, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self._action_size = network.spec.continuous_size
        twin_critic = TorchNetwork(network, device, seed + 1).critic
        self._log_temperature = nn.Parameter(
            torch.full((1,), math.log(INITIAL_TEMPERATURE), dtype=torch.float32, device=device)
        )
        self.extra: nn.Module = nn.ParameterDict({"log_temperature": self._log_temperature})
        self.extra.add_module("twin", twin_critic)
        self.online: nn.Module = nn.ModuleList([self.net.critic, twin_critic])
        self.target: nn.Module = copy.deepcopy(self.online)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((rows, 2, self._action_size), np.float32)

    def backward(self, batch: Transitions) -> tuple[list[Tensor], Tensor]:
        net, temperature = self.net, self._log_temperature.detach().exp()[0]
        with torch.no_grad():
            next_features = net.encode(batch.next_obs)
            next_action, next_log_prob = self._sample_action(next_features, batch.noise[:, 0])
            next_q = self._q_values(self.target, next_features, next_action).amin(0)
            target = batch.reward + batch.discount * (next_q - temperature * next_log_prob)

        features = net.encode(batch.obs)
        errors = (self._q_values(self.online, features, batch.action) - target).square().mean(0)
        value_loss = batch.weight @ errors
        value_loss.backward()

        # Only the critics train the encoder. The actor's gradient would make its features drift.
        features = features.detach()
        action, log_prob = self._sample_action(features, batch.noise[:, 1])
        q = self._q_values(self.online, features, action).amin(0)
        policy_loss = batch.weight @ (temperature * log_prob - q)
        entropy = -batch.weight @ log_prob.detach()
        excess_entropy = entropy / self._action_size - TARGET_ENTROPY
        temperature_loss = self._log_temperature[0] * excess_entropy
        (policy_loss + temperature_loss).backward(
            inputs=[*net.actor.parameters(), self._log_temperature]
        )
        return [policy_loss, value_loss, entropy, temperature], errors

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        return {}  # SAC explores by sampling its actions.

    def _sample_action(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = mean_and_log_std(self.net.outputs(features), torch.tanh)
        unsquashed = mean + log_std.exp() * noise
        # The logarithm of tanh's slope, in a form that cannot overflow.
        log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
        log_prob = -0.5 * noise.square() - log_std - HALF_LOG_TAU - log_slope
        return unsquashed.tanh(), log_prob.sum(1)

    def _q_values(self, critics: nn.Module, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([features, action], dim=1)
        return torch.stack([critic(inputs)[:, 0] for critic in critics.children()])
