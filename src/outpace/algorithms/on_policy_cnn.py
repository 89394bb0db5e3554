"""The compiled on-policy back end with CNNs, which the actor and the critic share."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outpace.algorithms.centering import centered
from outpace.algorithms.on_policy_backend import Batch, Loss
from outpace.algorithms.on_policy_compiled import CompiledBackend, FitSettings, clamp_log_std
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.nn.compiled.adam import Weights, add_up, apply_gradient, clip_scale, sum_of_squares
from outpace.nn.compiled.cnn import BLOCK
from outpace.nn.compiled.encoder import CompiledEncoder, frames_of
from outpace.nn.compiled.mlp import Trainable, add_input_derivatives
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace.utils.machine import Cores
from outpace.utils.parallel import in_parallel, split

_MIN_PART_ROWS = 16  # Each thread reads all the weights, which fewer rows would not repay.


class _Part(NamedTuple):
    """What one thread works with."""

    encoder: CompiledEncoder
    actor: Trainable
    critic: Trainable

    @property
    def weights(self) -> tuple[Weights, Weights, Weights]:
        return self.encoder.weights, self.actor.weights, self.critic.weights


def compiled_backend(network: NetworkSpec, config: Config, cores: Cores) -> CompiledBackend:
    return (CompiledCnnBackend if network.cnns else CompiledBackend)(network, config, cores)


class CompiledCnnBackend(CompiledBackend):
    """Each core takes a part of the minibatch, and the parts' gradients are then added up."""

    def __init__(self, network: NetworkSpec, config: Config, cores: Cores) -> None:
        super().__init__(network, config, cores)
        self._encoder = CompiledEncoder(network, learns=True)
        self._encoder.initialize(config.seed)
        self._parts = [_Part(self._encoder, self._actor, self._critic)]
        while len(self._parts) < min(cores.total, config.minibatch // _MIN_PART_ROWS):
            nets = zip(self._mlps, (self._actor, self._critic), strict=True)
            copies = (mlp.sharing_weights(net) for mlp, net in nets)
            self._parts.append(_Part(self._encoder.sharing_weights(), *copies))
        own, gradient = map(self._mlps[0].named, (self._actor.parameters, self._actor.gradient))
        weight, bias = "actor.0.weight", "actor.0.bias"
        self._first_layer = own[weight], own[bias], gradient[weight], gradient[bias]

    def _features(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        encoder, frames = self._encoder, frames_of(rollout, 0, rollout.size)
        inputs = super()._features(rollout, normalizer)
        self._observed = encoder.observed(inputs, frames, encoder.scales(normalizer))
        shares = zip(self._parts, self._shares(np.arange(rollout.size)), strict=False)
        in_parallel(
            self._threads, [partial(p.encoder.encode, self._observed, rows) for p, rows in shares]
        )
        self._mean_features = self._observed.features.mean(axis=0)
        self._mean_features[self._actor.unseen] = 0
        return self._observed.features

    def _fit(self, batch: Batch, loss: Loss, actor: FitSettings, critic: FitSettings) -> Array:
        sums, step = np.zeros(len(loss.metrics) + 2), self._adam_steps
        for order in batch.order:
            for start, stop in pairwise(batch.edges.tolist()):
                add = partial(self._add_gradients, batch, loss, critic, 1 / (stop - start))
                shares = zip(self._parts, self._shares(order[start:stop]), strict=False)
                found = in_parallel(self._threads, [partial(add, *share) for share in shares])
                step += 1
                sums[:-2] += sum(found)
                add_up([part.weights for part in self._parts[: len(found)]])
                with centered(*self._first_layer, self._mean_features):
                    sums[-2:] += self._step(step, actor, critic)
        return sums

    def _add_gradients(
        self, batch: Batch, loss: Loss, settings: FitSettings, share: float, part: _Part,
        rows: Array,
    ) -> Array:  # fmt: skip
        assert loss.add_gradients is not None
        sums, observed = np.zeros(len(loss.metrics)), self._observed
        for first in range(0, len(rows), BLOCK):
            block = rows[first : first + BLOCK]
            part.encoder.encode(observed, block)
            loss.add_gradients(
                part.actor, part.critic, observed.features, block, share, batch, settings,
                self._columns, sums,
            )  # fmt: skip
            d_features = np.zeros((len(block), part.encoder.width), np.float32)
            add_input_derivatives(part.actor, d_features)
            add_input_derivatives(part.critic, d_features)
            part.encoder.backward(observed, block, d_features)
        return sums

    def _step(self, step: int, actor: FitSettings, critic: FitSettings) -> tuple[float, float]:
        """As in PyTorch, the encoder has the actor's rate, and is clipped together with it."""
        totals = self._parts[0].weights
        of_encoder, of_actor, of_critic = (sum_of_squares(each.gradient) for each in totals)
        actor_norm, critic_norm = math.sqrt(of_encoder + of_actor), math.sqrt(of_critic)
        norms = actor_norm, actor_norm, critic_norm
        for weights, own, norm in zip(totals, (actor, actor, critic), norms, strict=True):
            apply_gradient(weights, step, own.learning_rate, clip_scale(norm, own.max_grad_norm))
        clamp_log_std(self._actor, self._columns)
        return actor_norm, critic_norm

    def _shares(self, rows: Array) -> list[Array]:
        threads = min(len(self._parts), self._cores.for_learning, len(rows) // _MIN_PART_ROWS)
        return [rows[span] for span in split(len(rows), max(1, threads))]

    def _named(self, part: str, copy: bool) -> dict[str, Array]:
        flat = getattr(self._encoder.weights, part)
        return super()._named(part, copy) | self._encoder.named(flat.copy() if copy else flat)
