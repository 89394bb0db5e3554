"""Run an off-policy algorithm's gradient step on a device, and update its target network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from outpace.algorithms.off_policy import TARGET_PREFIX, Minibatch, Rates
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import LEARNER_PREFIX
from outpace.nn.adam import Adam
from outpace.nn.cuda import GraphedStep, to_device, to_numpy
from outpace.nn.pytorch import Layers, TorchNetwork, load_tensors, torch_threads
from outpace.utils.jit import Array
from outpace.utils.threads import Cores


class Transitions(NamedTuple):
    """A `Minibatch` on the device, with the model's noise."""

    weight: Tensor
    reward: Tensor
    discount: Tensor
    action: Tensor
    next_invalid_actions: Tensor
    invalid_actions: Tensor
    positions: Tensor
    scarcity: Tensor
    shifts: Tensor
    expert_action: Tensor
    imitation: Tensor
    loss_weights: Tensor
    noise: Tensor
    obs: Sequence[Tensor]
    next_obs: Sequence[Tensor]


_COLUMNS = len(Transitions._fields) - 2  # All but the observations, which are lists.


class Model(Protocol):
    """An off-policy algorithm's networks and loss. It is built from (network, device, seed).

    It may list MLPs as `normalized`. They get `input_decay`, and hidden layers of unit norm.
    """

    metrics: tuple[str, ...]
    largest_value: float  # Rewards are scaled so that the largest return so far has this size.
    priority_exponent: float  # Prioritised replay's alpha. Zero samples uniformly.
    net: TorchNetwork  # The weights that acting also has.
    extra: nn.Module  # The weights that only learning needs.
    online: nn.Module  # The parts of `net` and `extra` that have a target network.
    target: nn.Module  # A copy of `online`, which the back end moves slowly toward it.

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        """The random numbers for one step. `backward` may be a CUDA graph, which can draw none."""

    def backward(self, batch: Transitions) -> tuple[list[Tensor], Tensor]:
        """Compute the loss and its gradients. Returns the metrics, and each sample's error."""

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        """Noisy weights, which replace those of the same name while collecting."""


class OffPolicyTorchBackend:
    def __init__(
        self, model: Model, target_rate: float, cores: Cores, graphs: bool = False
    ) -> None:
        self.metrics, self.exploration_weights = model.metrics, model.exploration_weights
        self.largest_value, self.priority_exponent = model.largest_value, model.priority_exponent
        self._model, self._net = model, model.net
        self._target_rate, self._cores = target_rate, cores
        self._extra = dict(model.extra.named_parameters(LEARNER_PREFIX))
        trained = dict(self._net.named_parameters()) | self._extra
        actors = ("actor.",) if self._net.critic else ()  # With no critic, it is a Q-network.
        self._adam = Adam(trained, self._net.device, graphs, lambda name: name.startswith(actors))
        self._online: list[Tensor] = list(model.online.parameters())
        self._target: list[Tensor] = list(model.target.requires_grad_(False).parameters())
        self._normalized: Sequence[Layers] = getattr(model, "normalized", ())
        self._input_share_kept = self._online[0].new_ones(())  # A tensor, for a CUDA graph.
        written = self._adam.written + self._target
        self._graphed_step = GraphedStep(self._gradient_step, 0, written) if graphs else None

    def begin_update(self, normalizer: Normalizer, rates: Rates) -> None:
        self._adam.set_learning_rate(rates.learning_rate, rates.actor_scale)
        self._input_share_kept.fill_(rates.input_share_kept)
        for net in (self._net, self._model.target):
            if isinstance(net, TorchNetwork):
                net.set_normalizer(normalizer)

    def fit(self, batch: Minibatch, rng: np.random.Generator) -> tuple[Array, Array]:
        *columns, obs, next_obs = batch
        arrays = *columns, self._model.noise(len(batch.weight), rng), *obs, *next_obs
        step = self._graphed_step or self._gradient_step
        cores, rows = self._cores, len(batch.weight)
        with torch.enable_grad(), torch_threads(cores, id(self), rows, cores.total):
            result = step(*(to_device(array, self._net.device) for array in arrays))
        metrics, errors = np.split(result.cpu().numpy(), [len(self.metrics)])
        return metrics, errors

    def _gradient_step(self, *tensors: Tensor) -> Tensor:
        """It takes a flat list of tensors and returns one tensor, as a CUDA graph needs."""
        columns, both = tensors[:_COLUMNS], tensors[_COLUMNS:]
        obs, next_obs = both[: len(both) // 2], both[len(both) // 2 :]
        self._adam.zero_grad()
        metrics, errors = self._model.backward(Transitions._make((*columns, obs, next_obs)))
        features = self._net.actor.linears[0].in_features
        for mlp in self._normalized:
            mlp.linears[0].weight.data[:, :features] *= self._input_share_kept
        self._adam.step()
        with torch.no_grad():
            for mlp in self._normalized:
                mlp.normalize_hidden_weights()
            torch._foreach_lerp_(self._target, self._online, self._target_rate)
            return torch.cat([torch.stack(metrics), errors])

    def weights(self) -> dict[str, Array]:
        return self._net.weights() | to_numpy(dict(self._extra), self._net.device)

    def optimizer_state(self) -> dict[str, Array]:
        return self._adam.state() | to_numpy(self._target_tensors(), self._net.device)

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        load_tensors(self._extra, _starting_with(LEARNER_PREFIX, weights))
        self._adam.restore(optimizer or {})
        self._model.target.load_state_dict(self._model.online.state_dict())
        if optimizer:
            load_tensors(self._target_tensors(), _starting_with(TARGET_PREFIX, optimizer))

    def close(self) -> None:
        self._graphed_step = None  # It refers to this object, and would keep the GPU's memory.

    def _target_tensors(self) -> dict[str, Tensor]:
        tensors = self._model.target.state_dict(prefix=TARGET_PREFIX)
        return {name: tensor for name, tensor in tensors.items() if tensor.numel()}


def _starting_with(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if name.startswith(prefix)}
