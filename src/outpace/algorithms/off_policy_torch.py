"""Run an off-policy algorithm's gradient step on a device, and keep its target network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import current_thread, main_thread
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from outpace.algorithms.off_policy import Minibatch
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import LEARNERS_OWN
from outpace.nn.adam import Adam
from outpace.nn.cuda import GraphedStep, downloaded, uploaded
from outpace.nn.pytorch import TorchNetwork, load_tensors
from outpace.utils.jit import Array
from outpace.utils.machine import Cores

_TARGET = "target."


class Steps(NamedTuple):
    """A `Minibatch` on the device, with the algorithm's noise."""

    weight: Tensor
    reward: Tensor
    discount: Tensor
    action: Tensor
    invalid_actions: Tensor
    noise: Tensor
    before: Sequence[Tensor]
    after: Sequence[Tensor]


class Algorithm(Protocol):
    metrics: tuple[str, ...]
    largest_value: float
    priority_exponent: float
    net: TorchNetwork  # What the policy has too.
    own: nn.Module  # What only learning needs.
    online: nn.Module  # The parts of those two,
    target: nn.Module  # of which this is a slow copy.

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        """All the chance in a step. It is drawn outside, so that a step can be a CUDA graph."""

    def backward(self, steps: Steps) -> tuple[list[Tensor], Tensor]:
        """Find the gradients. Returns the metrics, and each sample's error."""

    def exploring(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]: ...


class TorchBackend:
    def __init__(
        self, algorithm: Algorithm, target_rate: float, cores: Cores, graphs: bool = False
    ) -> None:
        self.metrics, self.exploring = algorithm.metrics, algorithm.exploring
        self.largest_value = algorithm.largest_value
        self.priority_exponent = algorithm.priority_exponent
        self._algorithm, self._net = algorithm, algorithm.net
        self._target_rate, self._cores = target_rate, cores
        self._own = dict(algorithm.own.named_parameters(LEARNERS_OWN))
        self._adam = Adam(dict(self._net.named_parameters()) | self._own, self._net.device, graphs)
        self._online: list[Tensor] = list(algorithm.online.parameters())
        self._target: list[Tensor] = list(algorithm.target.requires_grad_(False).parameters())
        self._step: Callable[..., Tensor] = self._learn_from
        if graphs:
            self._step = GraphedStep(self._learn_from, 0, self._adam.changed + self._target)

    def use(self, normalizer: Normalizer, rate: float) -> None:
        self._adam.set_rate(rate)
        for net in (self._net, self._algorithm.target):
            if isinstance(net, TorchNetwork):
                net.use(normalizer)

    def fit(self, batch: Minibatch, rng: np.random.Generator) -> tuple[Array, Array]:
        if (callers_threads := torch.get_num_threads()) != self._cores.for_learning:
            torch.set_num_threads(self._cores.for_learning)  # For this thread alone.
        *columns, before, after = batch
        arrays = *columns, self._algorithm.noise(len(batch.weight), rng), *before, *after
        with torch.enable_grad():
            result = self._step(*(uploaded(array, self._net.device) for array in arrays))
        if torch.get_num_threads() != callers_threads and current_thread() is main_thread():
            torch.set_num_threads(callers_threads)  # It is the one that acts, too.
        metrics, errors = np.split(result.cpu().numpy(), [len(self.metrics)])
        return metrics, errors

    def _learn_from(self, *tensors: Tensor) -> Tensor:
        weight, reward, discount, action, invalid_actions, noise, *seen = tensors
        before, after = seen[: len(seen) // 2], seen[len(seen) // 2 :]
        self._adam.zero_grad()
        metrics, errors = self._algorithm.backward(
            Steps(weight, reward, discount, action, invalid_actions, noise, before, after)
        )
        self._adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(self._target, self._online, self._target_rate)
            return torch.cat([torch.stack(metrics), errors])

    def weights(self) -> dict[str, Array]:
        return self._net.weights() | downloaded(dict(self._own), self._net.device)

    def optimizer_state(self) -> dict[str, Array]:
        return self._adam.state() | downloaded(self._target_tensors(), self._net.device)

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        load_tensors(self._own, {k: v for k, v in weights.items() if k.startswith(LEARNERS_OWN)})
        self._adam.restore(optimizer or {})
        self._algorithm.target.load_state_dict(self._algorithm.online.state_dict())
        if optimizer:
            saved = {name: array for name, array in optimizer.items() if name.startswith(_TARGET)}
            load_tensors(self._target_tensors(), saved)

    def close(self) -> None:
        vars(self).pop("_step", None)  # It refers back to us, and would keep the device's memory.

    def _target_tensors(self) -> dict[str, Tensor]:
        tensors = self._algorithm.target.state_dict(prefix=_TARGET)
        return {name: tensor for name, tensor in tensors.items() if tensor.numel()}
