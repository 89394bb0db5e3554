"""Rainbow's networks and loss. Prioritised sampling and n-step returns come from the replay."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from outpace.algorithms.off_policy_torch import Transitions
from outpace.algorithms.rainbow.head import ATOMS, SUPPORT, choices_by_action, duelling_logits
from outpace.data.snapshot import LEARNER_PREFIX
from outpace.nn.atoms import project
from outpace.nn.distribution import MASKED_LOGIT
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array

_INITIAL_SIGMA = 0.5  # It is divided by the square root of a layer's input size.
_MAX_GRAD_NORM = 10.0
_IMITATION_TEMPERATURE = 0.02  # The expert's action is put a few times this far above the others.


class Rainbow:
    metrics: tuple[str, ...] = ("value_loss", "weight_noise")
    largest_value = 0.8  # The support ends at 1, which leaves room for a better policy.
    priority_exponent = 0.5

    def __init__(self, network: NetworkSpec, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self._target_net = copy.deepcopy(self.net)
        self.online: nn.Module = self.net
        self.target: nn.Module = self._target_net
        self._support = torch.from_numpy(SUPPORT).to(device)
        branches = network.spec.branches
        strides = [math.prod(branches[later:]) for later in range(1, len(branches) + 1)]
        self._strides = torch.tensor(strides, device=device)  # From choices to an action's index.
        self._choices = torch.from_numpy(choices_by_action(branches)).to(device)
        layers = self.net.actor.linears

        # Duelling: the value reads one half of the last hidden layer, the advantages the other.
        outputs, inputs = layers[-1].weight.shape
        is_value, is_first_half = np.arange(outputs) < ATOMS, np.arange(inputs) < inputs // 2
        is_connected = (is_value[:, None] == is_first_half) | (len(layers) == 1)
        self._duelling_mask = torch.from_numpy(is_connected.astype(np.float32)).to(device)

        # Noisy nets: copies of the last two layers hold each weight's sigma. A hidden layer that
        # reads the observation gets no noise, because the noise would swamp its few inputs.
        last = len(layers) - 1
        lowest = 1 if network.is_plain and last > 0 else 0
        depths = range(max(last - 1, lowest), last + 1)
        self._sigmas = {depth: copy.deepcopy(layers[depth]) for depth in depths}
        self.extra: nn.Module = nn.ModuleDict({f"sigma{k}": v for k, v in self._sigmas.items()})
        for sigma in self._sigmas.values():
            for parameter in sigma.parameters():
                nn.init.constant_(parameter, _INITIAL_SIGMA / math.sqrt(sigma.in_features))
        if 0 in self._sigmas:
            self._sigmas[0].weight.data[:, network.critic_only] = 0
        self._last_sigma = self._sigmas[last]
        self._last_sigma.weight.data.mul_(self._duelling_mask)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        """Factorised noise: one number for each input and each output of a noisy layer."""
        count = sum(sum(sigma.weight.shape) for sigma in self._sigmas.values())
        normal = rng.standard_normal(count, np.float32)
        return np.asarray(np.sign(normal) * np.sqrt(np.abs(normal)))

    def backward(self, batch: Transitions) -> tuple[list[Tensor], Tensor]:
        net, target_net = self.net, self._target_net
        obs, next_obs = (batch.obs, batch.shifts[0]), (batch.next_obs, batch.shifts[1])
        with torch.no_grad():
            # Double Q-learning: the online network picks the next action, and the target rates it.
            next_probs = duelling_logits(net.outputs(net.encode(*next_obs))).softmax(2)
            next_action = self._q_values(next_probs, batch.next_invalid_actions).argmax(1)
            rate = target_net.critic if net.critic else target_net.outputs
            next_logits = duelling_logits(rate(target_net.encode(*next_obs)))
            returns = batch.reward[:, None] + batch.discount[:, None] * self._support
            target_dist = project(_select(next_logits, next_action).softmax(1), returns, 1.0)

        def error_of(logits: Tensor) -> Tensor:
            log_probs = _select(logits, self._index_of(batch.action)).log_softmax(1)
            return torch.sum(torch.xlogy(target_dist, target_dist) - target_dist * log_probs, 1)

        features = net.encode(*obs)
        noisy_layers = self._noisy_layers(batch.noise)
        logits = duelling_logits(net.actor(net.seen_by_actor(features), noisy_layers))
        kl = error_of(logits)
        if net.critic:
            kl = (kl + error_of(duelling_logits(net.critic(features)))) / 2
        total = loss = batch.loss_weights[0] * (batch.weight @ kl)
        if batch.expert_action.shape[1]:
            q_values = self._q_values(logits.softmax(2), batch.invalid_actions)
            expert_action = self._index_of(batch.expert_action)
            errors = cross_entropy(
                q_values / _IMITATION_TEMPERATURE, expert_action, reduction="none"
            )
            total = total + batch.weight @ (batch.imitation * errors)
        total.backward()
        nn.utils.clip_grad_norm_([*net.parameters(), *self.extra.parameters()], _MAX_GRAD_NORM)
        return [loss, self._last_sigma.bias.abs().mean()], kl

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        noisy = {}
        for depth, out_noise, in_noise in self._noise_by_layer(self.noise(0, rng)):
            for part, noise in (("weight", np.outer(out_noise, in_noise)), ("bias", out_noise)):
                name, sigma = f"actor.{depth}.{part}", f"{LEARNER_PREFIX}.sigma{depth}.{part}"
                noisy[name] = weights[name] + weights[sigma] * noise
        return noisy

    def _q_values(self, probs: Tensor, invalid_actions: Tensor) -> Tensor:
        is_invalid = invalid_actions.float() @ self._choices.T > 0
        return (probs @ self._support).masked_fill(is_invalid, MASKED_LOGIT)

    def _index_of(self, action: Tensor) -> Tensor:
        return (action.long() * self._strides).sum(1)

    def _noisy_layers(self, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers: list[tuple[Tensor, Tensor]] = [(a.weight, a.bias) for a in self.net.actor.linears]
        for depth, out_noise, in_noise in self._noise_by_layer(noise):
            (weight, bias), sigma = layers[depth], self._sigmas[depth]
            weight = weight.addcmul(sigma.weight, out_noise.outer(in_noise))
            layers[depth] = weight, bias.addcmul(sigma.bias, out_noise)
        weight, bias = layers.pop()
        # The masked weights start at zero and get no gradient, so acting needs no mask.
        return [*layers, (weight * self._duelling_mask, bias)]

    def _noise_by_layer(self, noise: Any) -> Iterator[tuple[int, Any, Any]]:
        for depth, sigma in self._sigmas.items():
            outputs, total = sigma.out_features, sum(sigma.weight.shape)
            yield depth, noise[:outputs], noise[outputs:total]
            noise = noise[total:]


def _select(logits: Tensor, action: Tensor) -> Tensor:
    return logits.take_along_dim(action[:, None, None], dim=1)[:, 0]
