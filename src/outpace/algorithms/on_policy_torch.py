"""The on-policy back end in PyTorch. Nothing is read back until the last minibatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from outpace.algorithms.on_policy import LOG_RATIO_LIMIT, Batch, OnPolicyConfig
from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.data.sequences import Packed, along_trajectories, packed
from outpace.nn.adam import Adam
from outpace.nn.cuda import GraphedStep, uploaded
from outpace.nn.distribution import HALF_LOG_TAU, LOG_STD_RANGE, MASKED_LOGIT
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array
from outpace.utils.machine import Cores


class TorchBackend:
    def __init__(
        self,
        network: NetworkSpec,
        config: OnPolicyConfig,
        seed: int,
        device: str,
        cores: Cores,
        graphs: bool = False,
        mixed_precision: bool = False,
    ) -> None:
        # A GPU's convolutions keep ten bits or fewer, and round otherwise for each batch size.
        # And a memory may have been built up under older weights.
        self.recompute_log_probs = (device != "cpu" and not network.is_plain) or network.memory > 0
        self._mixed_precision = mixed_precision
        self._config = config
        self._cores = cores
        self._callers_threads = torch.get_num_threads()
        self._net = TorchNetwork(network, device, seed)
        self._adam = Adam(dict(self._net.named_parameters()), self._net.device, graphs)
        # Clipped apart, so that a critic's large error cannot shrink the actor's step.
        trained = self._adam.trained.items()
        self._critic_side = [p for name, p in trained if name.startswith("critic.")]
        self._actor_side = [p for name, p in trained if not name.startswith("critic.")]
        self._step: Callable[..., Tensor] = self._learn_from
        if graphs:
            self._step = GraphedStep(self._learn_from, config.minibatch, self._adam.changed)
        self._rollout = Rollout(network.spec, 0)
        self._rows: dict[str, Tensor] = {}
        self._images: list[Tensor] = []

    @torch.no_grad()
    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        size, self._callers_threads = rollout.size, torch.get_num_threads()
        self._rollout = rollout
        self._net.use(normalizer)
        self._images = [self._upload(images[:size]) for images in rollout.observations.images]
        self._rows = {
            "vector": self._upload(normalizer.inputs(rollout, 0, size)),
            "frames": self._upload(rollout.frames(np.arange(size))),
            "action": self._upload(rollout.actions[:size]),
            "forbidden": self._upload(rollout.invalid_actions[:size]),
        }
        fragments = torch.arange(size, device=self._net.device).split(self._config.minibatch)
        features = torch.cat([self._encode(self._observed(rows)) for rows in fragments])
        if self._net.memory_size:
            features = self._remembering_all(features)
        self._rows["outputs"] = self._net.outputs(features)
        return self._net.values(features).cpu().numpy()

    def _remembering_all(self, features: Tensor) -> Tensor:
        """Run the memory along every stream, and keep its state before each row.

        So a minibatch can begin a sequence anywhere, from a state that these weights would give.
        """
        rollout, net = self._rollout, self._net
        everything, steps = np.arange(rollout.size), rollout.steps()
        sequences = packed(rollout, along_trajectories(rollout, everything))
        rows = self._upload(sequences.rows)
        before = self._rows["memory"] = self._upload(rollout.memory_before(everything))
        after = self._remembering(features[rows], sequences)[rows.argsort()]
        reached = self._upload(rollout["successor"][steps].astype(np.int64))
        before[reached] = after[self._upload(steps), -net.memory_size :]
        return after

    def _remembering(self, features: Tensor, sequences: Packed) -> Tensor:
        state = self._rows["memory"][self._upload(sequences.firsts)]
        return self._net.unroll(features, state, sequences.widths)

    @torch.no_grad()
    def log_probs(self, rows: Array) -> Array:
        on_device = self._upload(rows)
        taken = (self._rows[name][on_device] for name in ("outputs", "action", "forbidden"))
        return self._score(*taken)[0].cpu().numpy()

    def fit(self, batch: Batch, rate: float) -> Array:
        columns = np.stack([batch.log_prob, batch.advantage, batch.target], axis=1)
        self._rows["columns"] = self._upload(columns.astype(np.float32))
        weight = self._upload(batch.weight.astype(np.float32))
        self._adam.set_rate(rate)
        metrics = []
        with torch.enable_grad():
            for epoch, on_device in zip(batch.order, self._upload(batch.order), strict=True):
                for first, stop in pairwise(batch.edges.tolist()):
                    rows, step = on_device[first:stop], self._step
                    if self._net.memory_size:
                        sequences = packed(self._rollout, epoch[first:stop])
                        rows = self._upload(sequences.rows)
                        step = partial(self._learn_from, sequences=sequences)
                    taken = (self._rows[name][rows] for name in ("columns", "action", "forbidden"))
                    metrics.append(step(weight[rows] / len(rows), *taken, *self._observed(rows)))
        self._rows, self._images = {}, []
        torch.set_num_threads(self._callers_threads)  # The warm-up runs on the thread that acts.
        return torch.stack(metrics).mean(dim=0).cpu().numpy()

    def _learn_from(
        self,
        share: Tensor,
        columns: Tensor,
        action: Tensor,
        invalid_actions: Tensor,
        *observed: Tensor,
        sequences: Packed | None = None,
    ) -> Tensor:
        config, net = self._config, self._net
        old_log_prob, advantage, target = columns.unbind(1)
        features = self._encode(observed)
        if sequences:
            features = self._remembering(features, sequences)
        log_prob, entropy = self._score(net.outputs(features), action, invalid_actions)

        log_ratio = (log_prob - old_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage)
        value_loss = (net.values(features) - target).square()
        loss = policy_loss - config.entropy * entropy + config.value_weight * value_loss

        self._adam.zero_grad()
        (share * loss).sum().backward()
        actor_norm = torch.nn.utils.clip_grad_norm_(self._actor_side, config.max_grad_norm)
        critic_norm = torch.nn.utils.clip_grad_norm_(self._critic_side, config.max_grad_norm)
        self._adam.step()
        with torch.no_grad():
            net.log_std.clamp_(*LOG_STD_RANGE)
            kl, clipped = ratio - 1 - log_ratio, ((ratio - 1).abs() > config.clip).float()
            means = (torch.stack([policy_loss, entropy, kl, clipped, value_loss]) * share).sum(1)
            return torch.stack([*means[:4], actor_norm, means[4], critic_norm])

    def _observed(self, rows: Tensor) -> list[Tensor]:
        if torch.get_num_threads() != (threads := self._cores.for_learning):
            torch.set_num_threads(threads)  # For this thread alone.
        ages = self._rows["frames"][rows].unbind(1)
        frames = [images.index_select(0, age) for images in self._images for age in ages]
        return [self._rows["vector"][rows], *frames]

    def _encode(self, observed: Sequence[Tensor]) -> Tensor:
        if not self._mixed_precision:
            return self._net.encode(observed)
        # Only the CNNs. Vectors, heads, the loss and the weights stay in float32.
        with torch.autocast(self._net.device.type, torch.bfloat16, cache_enabled=False):
            return self._net.encode(observed).float()

    def _score(
        self, outputs: Tensor, actions: Tensor, invalid_actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's log-probability and entropy."""
        log_std, branches = self._net.log_std, self._net.spec.branches
        continuous = len(log_std)
        noise = (actions[:, :continuous] - outputs[:, :continuous]) * (-log_std).exp()
        constant = (log_std + HALF_LOG_TAU).sum()
        log_prob = -0.5 * noise.square().sum(1) - constant
        entropy = (0.5 * continuous + constant).expand(len(outputs))
        logits = outputs[:, continuous:].masked_fill(invalid_actions, MASKED_LOGIT)
        for column, branch in enumerate(logits.split(branches, 1) if branches else (), continuous):
            log_p = branch.log_softmax(1)
            log_prob = log_prob + log_p.gather(1, actions[:, column, None].long())[:, 0]
            entropy = entropy - (log_p.exp() * log_p).sum(1)
        return log_prob, entropy

    def weights(self) -> dict[str, Array]:
        return self._net.weights()

    def optimizer_state(self) -> dict[str, Array]:
        return self._adam.state()

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        self._adam.restore(optimizer or {})

    def close(self) -> None:
        vars(self).pop("_step", None)  # It refers back to us, and would keep the device's memory.

    def _upload(self, array: Array) -> Tensor:
        return uploaded(array, self._net.device)
