"""Rainbow (arXiv 1710.02298). Its prioritised draws and n-step returns come from the replay."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outpace.algorithms.off_policy_torch import Steps
from outpace.data.snapshot import LEARNERS_OWN
from outpace.nn.heads import SUPPORT, choices_made, duelling_logits
from outpace.nn.policy import ATOMS, NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array

_FIRST_NOISE = 0.5  # Over the root of a layer's inputs.
_MOST_GRADIENT = 10.0


class Rainbow:
    metrics: tuple[str, ...] = ("value_loss", "weight_noise")
    largest_value = 0.8  # The support ends at 1, which leaves room for a better policy.
    priority_exponent = 0.5

    def __init__(self, network: NetworkSpec, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self._target = copy.deepcopy(self.net)
        self.online: nn.Module = self.net
        self.target: nn.Module = self._target
        self._support = torch.from_numpy(SUPPORT).to(device)
        branches = network.spec.branches  # Each combination of their picks is one action.
        strides = [math.prod(branches[later:]) for later in range(1, len(branches) + 1)]
        self._strides = torch.tensor(strides, device=device)
        self._made = torch.from_numpy(choices_made(*branches)).to(device)
        layers = self.net.actor.linears

        # Duelling: the value reads one half of the last hidden layer, the advantages the other.
        outputs, inputs = layers[-1].weight.shape
        is_value, is_first_half = np.arange(outputs) < ATOMS, np.arange(inputs) < inputs // 2
        wired = (is_value[:, None] == is_first_half) | (len(layers) == 1)
        self._wired = torch.from_numpy(wired.astype(np.float32)).to(device)

        # Noisy: copies of the last two layers hold how far each weight strays. Not one that reads
        # the observation, though, whose few inputs the noise would drown.
        last = len(layers) - 1
        depths = range(max(last - 1, min(last, int(network.is_plain))), last + 1)
        self._sigmas = {depth: copy.deepcopy(layers[depth]) for depth in depths}
        self.own: nn.Module = nn.ModuleDict({f"sigma{k}": v for k, v in self._sigmas.items()})
        for sigma in self._sigmas.values():
            for part in sigma.parameters():
                nn.init.constant_(part, _FIRST_NOISE / math.sqrt(sigma.in_features))
        self._last_sigma = self._sigmas[last]
        self._last_sigma.weight.data.mul_(self._wired)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        """Factorised: one number for each input and each output of a layer."""
        count = sum(sum(sigma.weight.shape) for sigma in self._sigmas.values())
        normal = rng.standard_normal(count, np.float32)
        return np.asarray(np.sign(normal) * np.sqrt(np.abs(normal)))

    def backward(self, steps: Steps) -> tuple[list[Tensor], Tensor]:
        net, target = self.net, self._target
        with torch.no_grad():
            # Double: the online network picks the next action, and the target judges it.
            chances = duelling_logits(net.outputs(net.encode(steps.after))).softmax(2)
            invalid_actions = steps.invalid_actions.float() @ self._made.T > 0
            best = (chances @ self._support).masked_fill(invalid_actions, -math.inf).argmax(1)
            judged = _of(best, duelling_logits(target.outputs(target.encode(steps.after))))
            moved = steps.reward[:, None] + steps.discount[:, None] * self._support
            wanted = projected(judged.softmax(1), moved)

        outputs = net.actor(net.encode(steps.before), self._noisy_layers(steps.noise))
        taken = (steps.action.long() * self._strides).sum(1)
        log_chances = _of(taken, duelling_logits(outputs)).log_softmax(1)
        errors = (torch.xlogy(wanted, wanted) - wanted * log_chances).sum(1)  # KL divergence.
        loss = steps.weight @ errors
        loss.backward()
        trained = [*net.parameters(), *self.own.parameters()]
        nn.utils.clip_grad_norm_(trained, _MOST_GRADIENT)
        return [loss, self._last_sigma.bias.abs().mean()], errors

    def exploring(self, weights: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        drawn = {}
        for depth, on_outputs, on_inputs in self._split(self.noise(0, rng)):
            for part, noise in (("weight", np.outer(on_outputs, on_inputs)), ("bias", on_outputs)):
                name, sigma = f"actor.{depth}.{part}", f"{LEARNERS_OWN}.sigma{depth}.{part}"
                drawn[name] = weights[name] + weights[sigma] * noise
        return drawn

    def _noisy_layers(self, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers: list[tuple[Tensor, Tensor]] = [(a.weight, a.bias) for a in self.net.actor.linears]
        for depth, on_outputs, on_inputs in self._split(noise):
            (weight, bias), sigma = layers[depth], self._sigmas[depth]
            weight = weight.addcmul(sigma.weight, on_outputs.outer(on_inputs))
            layers[depth] = weight, bias.addcmul(sigma.bias, on_outputs)
        weight, bias = layers.pop()
        return [*layers, (weight * self._wired, bias)]  # The rest start at zero, and so stay.

    def _split(self, noise: Any) -> Iterator[tuple[int, Any, Any]]:
        for depth, sigma in self._sigmas.items():
            outputs, both = sigma.out_features, sum(sigma.weight.shape)
            yield depth, noise[:outputs], noise[outputs:both]
            noise = noise[both:]


def projected(chances: Tensor, values: Tensor) -> Tensor:
    """Distributional: share each value's chance between the two atoms around it."""
    position = (values.clamp(-1, 1) + 1) * ((ATOMS - 1) / 2)
    below = position.floor().clamp(max=ATOMS - 2)
    upper_part = chances * (position - below)
    result = torch.zeros_like(chances).scatter_add_(1, below.long(), chances - upper_part)
    return result.scatter_add_(1, below.long() + 1, upper_part)


def _of(actions: Tensor, logits: Tensor) -> Tensor:
    return logits.take_along_dim(actions[:, None, None], dim=1)[:, 0]
