"""Soft actor-critic, with automatic temperature (arXiv 1812.05905)."""

from __future__ import annotations

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from outpace.algorithms.off_policy_torch import Steps
from outpace.nn.distribution import HALF_LOG_TAU
from outpace.nn.heads import squashed_log_std
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array

_FIRST_TEMPERATURE = 0.01
_WANTED_ENTROPY = -1.0  # For each number of an action.


class SAC:
    metrics: tuple[str, ...] = ("policy_loss", "value_loss", "entropy", "temperature")
    largest_value = 10.0  # Large enough that an action's small effect is not lost in Adam's noise.
    priority_exponent = 0.0

    def __init__(self, network: NetworkSpec, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self._actions = network.spec.continuous_size
        self._twin = TorchNetwork(network, device, seed + 1).critic
        self._log_temperature = nn.Parameter(
            torch.full((1,), math.log(_FIRST_TEMPERATURE), dtype=torch.float32, device=device)
        )
        self.own: nn.Module = nn.ParameterDict({"log_temperature": self._log_temperature})
        self.own.add_module("twin", self._twin)
        self.online: nn.Module = nn.ModuleList([self.net.critic, self._twin])
        self.target: nn.Module = copy.deepcopy(self.online)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((rows, 2, self._actions), np.float32)

    def backward(self, steps: Steps) -> tuple[list[Tensor], Tensor]:
        net, temperature = self.net, self._log_temperature.detach().exp()[0]
        with torch.no_grad():
            after = net.encode(steps.after)
            action, log_prob = self._act(after, steps.noise[:, 0])
            value = self._values(self.target, after, action).amin(0) - temperature * log_prob
            target = steps.reward + steps.discount * value

        # Only the critics train an encoder: the actor's gradient would make its features drift.
        before = net.encode(steps.before)
        errors = (self._values(self.online, before, steps.action) - target).square().mean(0)
        value_loss = steps.weight @ errors
        value_loss.backward()

        action, log_prob = self._act(before.detach(), steps.noise[:, 1])
        value = self._values(self.online, before.detach(), action).amin(0)
        policy_loss = steps.weight @ (temperature * log_prob - value)
        entropy = -steps.weight @ log_prob.detach()
        temperature_loss = self._log_temperature[0] * (entropy / self._actions - _WANTED_ENTROPY)
        (policy_loss + temperature_loss).backward(
            inputs=[*net.actor.parameters(), self._log_temperature]
        )
        return [policy_loss, value_loss, entropy, temperature], errors

    def exploring(self, weights: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        return {}  # Its actions are random as they are.

    def _act(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.net.outputs(features).chunk(2, dim=1)
        log_std = squashed_log_std(spread, torch.tanh)
        free = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - free - softplus(-2 * free))  # Of tanh, without overflow.
        log_prob = -0.5 * noise.square() - log_std - HALF_LOG_TAU - log_slope
        return free.tanh(), log_prob.sum(1)

    def _values(self, critics: nn.Module, features: Tensor, action: Tensor) -> Tensor:
        both = torch.cat([features, action], dim=1)
        return torch.stack([critic(both)[:, 0] for critic in critics.children()])
