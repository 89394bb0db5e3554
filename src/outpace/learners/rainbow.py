"""Rainbow (arXiv 1710.02298). Its prioritised draws and n-step returns come from the replay."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outpace.jit import Array
from outpace.learners.off_policy_torch import Steps
from outpace.policies.contract import ATOMS, LEARNERS_OWN, Network
from outpace.policies.heads import SUPPORT, duelling_logits
from outpace.policies.pytorch import TorchNetwork

_FIRST_NOISE = float(os.environ.get("S0", 0.5))  # Over the root of a layer's inputs.
_MOST_GRADIENT = 10.0


class Rainbow:
    metrics: tuple[str, ...] = ("value_loss", "weight_noise")
    largest_value = float(
        os.environ.get("LV", 0.8)
    )  # The support ends at 1, which leaves room for a better policy.
    priority_exponent = 0.5

    def __init__(self, network: Network, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self.online: nn.Module = self.net
        self._target = copy.deepcopy(self.net)
        self.target: nn.Module = self._target
        self._support = torch.from_numpy(SUPPORT).to(device)
        self._shapes = [tuple(layer.weight.shape) for layer in self.net.actor.linears]

        # Duelling: the value reads one half of the last hidden layer, the advantages the other.
        outputs, inputs = self._shapes[-1]
        is_value, is_first_half = np.arange(outputs) < ATOMS, np.arange(inputs) < inputs // 2
        wired = (is_value[:, None] == is_first_half) | (len(self._shapes) == 1)
        self._wired = torch.from_numpy(wired.astype(np.float32)).to(device)

        # Noisy: a second set of layers holds how far each weight strays.
        self._sigmas = copy.deepcopy(self.net.actor)
        self.own: nn.Module = nn.ModuleDict({"sigma": self._sigmas})
        for layer in self._sigmas.linears:
            for sigma in layer.parameters():
                nn.init.constant_(sigma, _FIRST_NOISE / math.sqrt(layer.weight.shape[1]))
        self._sigmas.linears[-1].weight.data.mul_(self._wired)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        """Factorised: one number for each input and each output of a layer."""
        normal = rng.standard_normal(np.sum(self._shapes), np.float32)
        return np.asarray(np.sign(normal) * np.sqrt(np.abs(normal)))

    def backward(self, steps: Steps) -> tuple[list[Tensor], Tensor]:
        net, target = self.net, self._target
        with torch.no_grad():
            # Double: the online network picks the next action, and the target judges it.
            values = (
                duelling_logits(net.outputs(net.encode(steps.after))).softmax(2) @ self._support
            )
            best = values.masked_fill(steps.forbidden, -math.inf).argmax(1)
            judged = _of(best, duelling_logits(target.outputs(target.encode(steps.after))))
            moved = steps.reward[:, None] + steps.discount[:, None] * self._support
            wanted = projected(judged.softmax(1), moved)

        outputs = net.actor(net.encode(steps.before), self._noisy_layers(steps.noise))
        log_chances = _of(steps.action[:, 0].long(), duelling_logits(outputs)).log_softmax(1)
        errors = (torch.xlogy(wanted, wanted) - wanted * log_chances).sum(1)  # KL divergence.
        loss = steps.weight @ errors
        loss.backward()
        nn.utils.clip_grad_norm_(
            [*net.parameters(), *self.own.parameters()], _MOST_GRADIENT, foreach=True
        )
        return [loss, self._sigmas.linears[-1].bias.abs().mean()], errors

    def exploring(self, weights: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        drawn = {}
        for layer, (on_outputs, on_inputs) in enumerate(self._split(self.noise(0, rng))):
            for part, noise in (("weight", np.outer(on_outputs, on_inputs)), ("bias", on_outputs)):
                name, sigma = f"actor.{layer}.{part}", f"{LEARNERS_OWN}.sigma.{layer}.{part}"
                drawn[name] = weights[name] + weights[sigma] * noise
        return drawn

    def _noisy_layers(self, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers = [
            (
                torch.addcmul(mean.weight, sigma.weight, on_outputs.outer(on_inputs)),
                torch.addcmul(mean.bias, sigma.bias, on_outputs),
            )
            for mean, sigma, (on_outputs, on_inputs) in zip(
                self.net.actor.linears, self._sigmas.linears, self._split(noise), strict=True
            )
        ]
        weight, bias = layers.pop()
        return [*layers, (weight * self._wired, bias)]  # The rest start at zero, and so stay.

    def _split(self, noise: Any) -> Iterator[tuple[Any, Any]]:
        at = 0
        for outputs, inputs in self._shapes:
            yield noise[at : at + outputs], noise[at + outputs : at + outputs + inputs]
            at += outputs + inputs


def projected(chances: Tensor, values: Tensor) -> Tensor:
    """Distributional: share each value's chance between the two atoms around it."""
    position = (values.clamp(-1, 1) + 1) * ((ATOMS - 1) / 2)
    below = position.floor().clamp(max=ATOMS - 2)
    upper_part = chances * (position - below)
    result = torch.zeros_like(chances).scatter_add_(1, below.long(), chances - upper_part)
    return result.scatter_add_(1, below.long() + 1, upper_part)


def _of(actions: Tensor, logits: Tensor) -> Tensor:
    return logits.take_along_dim(actions[:, None, None], dim=1)[:, 0]
