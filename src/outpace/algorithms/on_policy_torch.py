"""The on-policy back end in PyTorch. It reads nothing from the device until the last minibatch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from outpace.algorithms.centering import centered
from outpace.algorithms.on_policy_backend import Batch, Loss, LossInputs
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.data.sequences import Packed, along_trajectories, packed
from outpace.nn.adam import Adam
from outpace.nn.cuda import GraphedStep, to_device
from outpace.nn.distribution import LOG_STD_RANGE
from outpace.nn.heads import OnPolicyHead
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork, torch_threads
from outpace.utils.jit import Array
from outpace.utils.threads import Cores


class OnPolicyTorchBackend:
    def __init__(
        self,
        network: NetworkSpec,
        config: Config,
        device: str,
        cores: Cores,
        graphs: bool = False,
        mixed_precision: bool = False,
    ) -> None:
        # A GPU's convolutions keep ten bits or fewer, and round differently for each batch size.
        # And a GRU's state may have been built up under older weights.
        self.recompute_log_probs = (
            device != "cpu" and not network.is_plain
        ) or network.rnn_size > 0
        self._uses_graphs, self._mixed_precision = graphs, mixed_precision
        self._config = config
        self._cores = cores
        self._head = cast(OnPolicyHead, network.head)
        self._net = TorchNetwork(network, device, config.seed)
        named = dict(self._net.named_parameters())
        self._adam = Adam(named, self._net.device, graphs, lambda k: not k.startswith("critic."))
        # The two gradients are clipped separately, so that a large value error cannot shrink the
        # actor's step.
        trained = self._adam.trained.items()
        self._critic_parameters = [p for name, p in trained if name.startswith("critic.")]
        self._actor_parameters = [p for name, p in trained if not name.startswith("critic.")]
        self._has_cnn = bool(network.cnns)
        self._mean_features = torch.zeros_like(self._net.actor.linears[0].weight.data[0])
        self._graphed_steps: dict[Loss, GraphedStep] = {}
        self._rollout = Rollout(network.spec, 0)
        self._columns: dict[str, Tensor] = {}  # On the device, and indexed by rollout row.
        self._images: list[Tensor] = []

    def configure(self, config: Config) -> None:
        self._config = config
        self._graphed_steps.clear()  # They have the old values built in.

    @torch.no_grad()
    def load_rollout(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        with self._on_threads():
            return self._load_rollout(rollout, normalizer)

    def _load_rollout(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        size, self._rollout = rollout.size, rollout
        self._net.set_normalizer(normalizer)
        self._images = [self._to_device(images[:size]) for images in rollout.observations.images]
        self._columns = {
            "vector": self._to_device(normalizer.inputs(rollout, 0, size)),
            "frames": self._to_device(rollout.frames(np.arange(size))),
            "action": self._to_device(rollout.actions[:size]),
            "invalid_actions": self._to_device(rollout.invalid_actions[:size]),
        }
        chunks = torch.arange(size, device=self._net.device).split(self._config.minibatch)
        features = torch.cat([self._encode(self._observations(rows)) for rows in chunks])
        if self._net.memory_size:
            features = self._unroll_rollout(features)
        if self._has_cnn:
            self._mean_features.copy_(self._net.seen_by_actor(features).mean(dim=0))
        self._columns["outputs"] = self._net.outputs(features)
        return self._net.values(features).cpu().numpy()

    @torch.no_grad()
    def log_probs(self, rows: Array) -> Array:
        columns = self._select(self._to_device(rows), "outputs", "action", "invalid_actions")
        log_prob, _ = self._head.log_prob_and_entropy(self._net.log_std, *columns)
        return np.asarray(log_prob.cpu().numpy())

    def fit(
        self, batch: Batch, loss: Loss, learning_rate: float, actor_rate_scale: float = 1.0
    ) -> dict[str, float]:
        fixed = np.stack([batch.log_prob, batch.advantage, batch.target], axis=1)
        self._columns["fixed"] = self._to_device(fixed.astype(np.float32))
        weight = self._to_device(batch.weight.astype(np.float32))
        self._adam.set_learning_rate(learning_rate, actor_rate_scale)
        step, metrics = self._step_function(loss), []
        with torch.enable_grad():
            for order, on_device in zip(batch.order, self._to_device(batch.order), strict=True):
                for start, stop in pairwise(batch.edges.tolist()):
                    rows = on_device[start:stop]
                    if self._net.memory_size:
                        sequences = packed(self._rollout, order[start:stop])
                        rows = self._to_device(sequences.rows)
                        step = partial(self._gradient_step, loss, sequences=sequences)
                    with self._on_threads(stop - start):
                        columns = self._select(rows, "fixed", "action", "invalid_actions")
                        obs = self._observations(rows)
                        metrics.append(step(weight[rows] / len(rows), *columns, *obs))
        for layers, scale in ((self._net.actor, actor_rate_scale), (self._net.critic, 1.0)):
            decay = self._config.input_decay * learning_rate * scale * len(metrics)
            layers.linears[0].weight.data *= math.exp(-decay)
        self._columns, self._images = {}, []
        return loss.named_metrics(torch.stack(metrics).mean(dim=0).cpu().numpy())

    def _gradient_step(
        self,
        loss: Loss,
        weight: Tensor,
        fixed: Tensor,
        action: Tensor,
        invalid_actions: Tensor,
        *obs: Tensor,
        sequences: Packed | None = None,
    ) -> Tensor:
        config, net = self._config, self._net
        features = self._encode(obs)
        if sequences:
            features = self._unroll(features, sequences)
        log_std = net.log_std if loss.trains_noise else net.log_std.detach() + 0 * net.log_std
        log_prob, entropy = self._head.log_prob_and_entropy(
            log_std, net.outputs(features), action, invalid_actions
        )
        old_log_prob, advantage, target = fixed.unbind(1)
        inputs = LossInputs(
            log_prob, entropy, net.values(features), old_log_prob, advantage, target,
            is_discrete=not len(log_std),
        )  # fmt: skip
        losses, metrics = loss.function(inputs, config)

        self._adam.zero_grad()
        (weight * losses).sum().backward()
        weights, biases = net.actor.linears[0].parameters()
        layer = weights.data, biases.data, weights.grad, biases.grad
        with centered(*layer, self._mean_features) if self._has_cnn else nullcontext():
            actor_norm = clip_grad_norm_(self._actor_parameters, config.max_grad_norm)
            critic_norm = clip_grad_norm_(self._critic_parameters, config.max_grad_norm)
            self._adam.step()
        with torch.no_grad():
            net.log_std.clamp_(*LOG_STD_RANGE)
            means = (torch.stack(metrics) * weight).sum(1)
            return torch.stack([*means, actor_norm, critic_norm])

    def weights(self) -> dict[str, Array]:
        return self._net.weights()

    def optimizer_state(self) -> dict[str, Array]:
        return self._adam.state()

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        self._adam.restore(optimizer or {})

    def close(self) -> None:
        self._graphed_steps.clear()  # They refer to this object, and would keep the GPU's memory.

    def _step_function(self, loss: Loss) -> Callable[..., Tensor]:
        step = partial(self._gradient_step, loss)
        if not self._uses_graphs:
            return step
        graphed = GraphedStep(step, self._config.minibatch, self._adam.written)
        return self._graphed_steps.setdefault(loss, graphed)  # It records on its first call.

    def _unroll_rollout(self, features: Tensor) -> Tensor:
        """Run the GRU along every trajectory, and keep its state before each row.

        A minibatch can then begin a sequence at any row, with the state that these weights give.
        """
        rollout, all_rows = self._rollout, np.arange(self._rollout.size)
        sequences = packed(rollout, along_trajectories(rollout, all_rows))
        rows, steps = self._to_device(sequences.rows), rollout.steps()
        rnn_state = self._columns["rnn_state"] = self._to_device(rollout.rnn_state_before(all_rows))
        unrolled = self._unroll(features[rows], sequences)[rows.argsort()]
        successors = self._to_device(rollout["successor"][steps].astype(np.int64))
        rnn_state[successors] = unrolled[self._to_device(steps), -self._net.memory_size :]
        return unrolled

    def _unroll(self, features: Tensor, sequences: Packed) -> Tensor:
        rnn_state = self._columns["rnn_state"][self._to_device(sequences.first_rows)]
        return self._net.unroll(features, rnn_state, sequences.batch_sizes)

    def _select(self, rows: Tensor, *names: str) -> list[Tensor]:
        return [self._columns[name][rows] for name in names]

    def _on_threads(self, timed_rows: int = 0) -> AbstractContextManager[None]:
        return torch_threads(self._cores, id(self), timed_rows, self._cores.total)

    def _observations(self, rows: Tensor) -> list[Tensor]:
        stacked_rows = self._columns["frames"][rows].unbind(1)
        frames = [images.index_select(0, each) for images in self._images for each in stacked_rows]
        return [self._columns["vector"][rows], *frames]

    def _encode(self, obs: Sequence[Tensor]) -> Tensor:
        if not self._mixed_precision:
            return self._net.encode(obs)
        # Only the CNNs use bfloat16. Vectors, heads, the loss and the weights stay in float32.
        with torch.autocast(self._net.device.type, torch.bfloat16, cache_enabled=False):
            return self._net.encode(obs).float()

    def _to_device(self, array: Array) -> Tensor:
        return to_device(array, self._net.device)
