"""The compiled on-policy back ends that divide each minibatch among threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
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
from outpace.nn.compiled import cnn, mlp
from outpace.nn.compiled.adam import (
    MIN_PART_IMAGES,
    MIN_PART_ROWS,
    Weights,
    add_up,
    apply_gradient,
    clip_scale,
    sum_of_squares,
)
from outpace.nn.compiled.encoder import CompiledEncoder, frames_of
from outpace.nn.compiled.mlp import Trainable, add_input_derivatives
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace.utils.parallel import in_parallel, split
from outpace.utils.threads import Cores

_MIN_PART_WORK = 4e6  # Rows times weights. Less takes no longer than handing it to a thread.


class _Part(NamedTuple):
    """What one thread works with."""

    encoder: CompiledEncoder
    actor: Trainable
    critic: Trainable

    @property
    def weights(self) -> tuple[Weights, Weights, Weights]:
        return self.encoder.weights, self.actor.weights, self.critic.weights


def compiled_backend(network: NetworkSpec, config: Config, cores: Cores) -> CompiledBackend:
    if network.cnns:
        parts = min(cores.total, config.minibatch // MIN_PART_IMAGES)
        return CompiledCnnBackend(network, config, cores, max(1, parts))
    weights = sum(net.count for net in mlp.mlps_of(network))
    part_rows = max(MIN_PART_ROWS, math.ceil(_MIN_PART_WORK / weights))
    parts = min(cores.total, config.minibatch // part_rows)
    if parts > CompiledBackend.max_threads:
        return ParallelBackend(network, config, cores, parts)
    return CompiledBackend(network, config, cores)


class ParallelBackend(CompiledBackend):
    """Each thread takes a part of the minibatch, and the parts' gradients are then added up."""

    _block = mlp.BLOCK

    def __init__(self, network: NetworkSpec, config: Config, cores: Cores, parts: int) -> None:
        super().__init__(network, config, cores)
        self.max_threads = parts
        self._encoder = CompiledEncoder(network, learns=True)
        self._encoder.initialize(config.seed)
        self._parts = [_Part(self._encoder, self._actor, self._critic)]
        while len(self._parts) < parts:
            nets = zip(self._mlps, (self._actor, self._critic), strict=True)
            copies = (layout.sharing_weights(net) for layout, net in nets)
            self._parts.append(_Part(self._encoder.sharing_weights(), *copies))

    def _fit_on(
        self, threads: int, batch: Batch, loss: Loss, actor: FitSettings, critic: FitSettings
    ) -> Array:
        if threads <= CompiledBackend.max_threads:  # Then no thread has to wait between steps.
            return super()._fit_on(threads, batch, loss, actor, critic)
        sums = np.zeros(len(loss.metrics) + 2)
        for step, rows in self._minibatches(batch):
            sums[:-2] += self._gradients(threads, rows, batch, loss, critic)
            sums[-2:] += self._step(step, actor, critic)
        return sums

    def _minibatches(self, batch: Batch) -> Iterator[tuple[int, Array]]:
        """Each one's rows, after the number of its Adam step."""
        spans = [slice(*pair) for pair in pairwise(batch.edges.tolist())]
        all_rows = (order[span] for order in batch.order for span in spans)
        return enumerate(all_rows, self._adam_steps + 1)

    def _gradients(
        self, threads: int, rows: Array, batch: Batch, loss: Loss, settings: FitSettings
    ) -> Array:
        """Leave the minibatch's gradient in the first part, and return the sums of the metrics."""

        def add(part: _Part, own: Array) -> Array:
            sums = np.zeros(len(loss.metrics))
            for first in range(0, len(own), self._block):
                block = own[first : first + self._block]
                self._add_block(part, block, 1 / len(rows), batch, loss, settings, sums)
            return sums

        jobs = [partial(add, *share) for share in self._shares(rows, threads)]
        found = in_parallel(self._threads, jobs)
        add_up([part.weights for part in self._parts[: len(found)]])
        return np.asarray(sum(found))

    def _add_block(
        self, part: _Part, rows: Array, share: float, batch: Batch, loss: Loss,
        settings: FitSettings, sums: Array,
    ) -> None:  # fmt: skip
        assert loss.add_gradients is not None
        loss.add_gradients(
            part.actor, part.critic, self._inputs, rows, share, batch, settings, self._columns, sums
        )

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

    def _shares(self, rows: Array, threads: int) -> Iterator[tuple[_Part, Array]]:
        spans = split(len(rows), max(1, min(threads, len(rows) // MIN_PART_IMAGES)))
        return zip(self._parts, (rows[span] for span in spans), strict=False)


class CompiledCnnBackend(ParallelBackend):
    """The actor and the critic share the CNNs."""

    _block = cnn.BLOCK

    def __init__(self, network: NetworkSpec, config: Config, cores: Cores, parts: int) -> None:
        super().__init__(network, config, cores, parts)
        own, gradient = map(self._mlps[0].named, (self._actor.parameters, self._actor.gradient))
        weight, bias = "actor.0.weight", "actor.0.bias"
        self._first_layer = own[weight], own[bias], gradient[weight], gradient[bias]

    def _features(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        encoder, frames = self._encoder, frames_of(rollout, 0, rollout.size)
        inputs = super()._features(rollout, normalizer)
        self._observed = encoder.observed(inputs, frames, encoder.scales(normalizer))
        threads = min(self.max_threads, self._cores.for_learning)
        shares = self._shares(np.arange(rollout.size), threads)
        in_parallel(
            self._threads, [partial(p.encoder.encode, self._observed, rows) for p, rows in shares]
        )
        self._mean_features = self._observed.features.mean(axis=0)
        self._mean_features[self._actor.unseen] = 0
        return self._observed.features

    def _fit(self, batch: Batch, loss: Loss, actor: FitSettings, critic: FitSettings) -> Array:
        sums = np.zeros(len(loss.metrics) + 2)
        for step, rows in self._minibatches(batch):
            with self._cores.threads_for(id(self), len(rows), self.max_threads) as threads:
                sums[:-2] += self._gradients(threads, rows, batch, loss, critic)
            with centered(*self._first_layer, self._mean_features):
                sums[-2:] += self._step(step, actor, critic)
        return sums

    def _add_block(
        self, part: _Part, rows: Array, share: float, batch: Batch, loss: Loss,
        settings: FitSettings, sums: Array,
    ) -> None:  # fmt: skip
        part.encoder.encode(self._observed, rows)
        super()._add_block(part, rows, share, batch, loss, settings, sums)
        d_features = np.zeros((len(rows), part.encoder.width), np.float32)
        add_input_derivatives(part.actor, d_features)
        add_input_derivatives(part.critic, d_features)
        part.encoder.backward(self._observed, rows, d_features)

    def _named(self, part: str, copy: bool) -> dict[str, Array]:
        flat = getattr(self._encoder.weights, part)
        return super()._named(part, copy) | self._encoder.named(flat.copy() if copy else flat)
