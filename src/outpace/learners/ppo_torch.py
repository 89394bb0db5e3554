"""PPO's update in PyTorch. Nothing is read back from the device until the last minibatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from outpace.jit import Array
from outpace.learners.ppo import LOG_RATIO_LIMIT, Batch, PPOConfig
from outpace.machine import Cores
from outpace.normalize import Normalizer
from outpace.policies.contract import Network
from outpace.policies.cuda import GraphedStep, downloaded, uploaded
from outpace.policies.distribution import HALF_LOG_TAU, LOG_STD_RANGE, MASKED_LOGIT
from outpace.policies.mlp import ADAM_BETAS, ADAM_EPSILON
from outpace.policies.pytorch import TorchNetwork
from outpace.rollout import Rollout

_MOMENTS = {"mean.": "exp_avg", "square.": "exp_avg_sq"}  # Our names, and PyTorch's.


class TorchBackend:
    def __init__(
        self,
        network: Network,
        config: PPOConfig,
        seed: int,
        device: str,
        cores: Cores,
        graphs: bool = False,
        mixed_precision: bool = False,
    ) -> None:
        # A GPU's convolutions keep ten bits or fewer, and round otherwise for each batch size.
        self.rounds_coarsely = device != "cpu" and not network.is_plain
        self._mixed_precision = mixed_precision
        self._config = config
        self._cores = cores
        self._callers_threads = torch.get_num_threads()
        self._net = TorchNetwork(network, device, seed)
        self._trained = {
            name: p for name, p in self._net.named_parameters() if p.requires_grad and p.numel()
        }
        # Clipped apart, so that a critic's large error cannot shrink the actor's step.
        self._critic_side = [p for name, p in self._trained.items() if name.startswith("critic.")]
        self._actor_side = [p for n, p in self._trained.items() if not n.startswith("critic.")]
        self._optimizer = torch.optim.Adam(
            self._trained.values(),
            lr=torch.zeros((), device=device) if graphs else 0.0,
            betas=ADAM_BETAS,
            eps=ADAM_EPSILON,
            fused=device != "mps",
            capturable=graphs,
        )
        changed: list[Tensor] = []
        for parameter in self._trained.values():  # Made now and never moved, for a graph's sake.
            # The fused step walks memory in order, so moments need their weight's layout.
            state = {key: torch.zeros_like(parameter) for key in _MOMENTS.values()}
            state["step"] = torch.zeros((), device="cpu" if device == "mps" else device)
            self._optimizer.state[parameter] = state
            changed += [parameter, *state.values()]
        self._step: Callable[..., Tensor] = self._learn_from
        if graphs:
            self._step = GraphedStep(self._learn_from, config.minibatch, changed)
        self._rows: dict[str, Tensor] = {}
        self._images: list[Tensor] = []

    @torch.no_grad()
    def take(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        size, self._callers_threads = rollout.size, torch.get_num_threads()
        self._net.use(normalizer)
        self._images = [self._upload(images[:size]) for images in rollout.observations.images]
        self._rows = {
            "vector": self._upload(normalizer.inputs(rollout, 0, size)),
            "frames": self._upload(rollout.frames(np.arange(size))),
            "action": self._upload(rollout.actions[:size]),
            "mask": self._upload(rollout.masks[:size]),
        }
        heads = []
        for rows in torch.arange(size, device=self._net.device).split(self._config.minibatch):
            features = self._encode(self._observed(rows))
            heads.append((self._net.outputs(features), self._net.values(features)))
        self._rows["outputs"], values = map(torch.cat, zip(*heads, strict=True))
        return values.cpu().numpy()

    @torch.no_grad()
    def log_probs(self, rows: Array) -> Array:
        on_device = self._upload(rows)
        taken = (self._rows[name][on_device] for name in ("outputs", "action", "mask"))
        return self._score(*taken)[0].cpu().numpy()

    def fit(self, batch: Batch, rate: float) -> Array:
        columns = np.stack([batch.log_prob, batch.advantage, batch.target], axis=1)
        self._rows["columns"] = self._upload(columns.astype(np.float32))
        weight = self._upload(batch.weight.astype(np.float32))
        group = self._optimizer.param_groups[0]
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        metrics = []
        with torch.enable_grad():
            for epoch in self._upload(batch.order):
                for first, stop in pairwise(batch.edges.tolist()):
                    rows = epoch[first:stop]
                    taken = (self._rows[name][rows] for name in ("columns", "action", "mask"))
                    share = weight[rows] / len(rows)
                    metrics.append(self._step(share, *taken, *self._observed(rows)))
        self._rows, self._images = {}, []
        torch.set_num_threads(self._callers_threads)  # The warm-up runs on the thread that acts.
        return torch.stack(metrics).mean(dim=0).cpu().numpy()

    def _learn_from(
        self, share: Tensor, columns: Tensor, action: Tensor, mask: Tensor, *observed: Tensor
    ) -> Tensor:
        config, net = self._config, self._net
        old_log_prob, advantage, target = columns.unbind(1)
        features = self._encode(observed)
        log_prob, entropy = self._score(net.outputs(features), action, mask)

        log_ratio = (log_prob - old_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage)
        value_loss = (net.values(features) - target).square()
        loss = policy_loss - config.entropy * entropy + config.value_weight * value_loss

        self._optimizer.zero_grad()
        (share * loss).sum().backward()
        actor_norm = torch.nn.utils.clip_grad_norm_(self._actor_side, config.max_grad_norm)
        critic_norm = torch.nn.utils.clip_grad_norm_(self._critic_side, config.max_grad_norm)
        self._optimizer.step()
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
            return self._net.encode(observed[0], observed[1:])
        # Only the CNNs. Vectors, heads, the loss and the weights stay in float32.
        with torch.autocast(self._net.device.type, torch.bfloat16, cache_enabled=False):
            return self._net.encode(observed[0], observed[1:]).float()

    def _score(self, outputs: Tensor, actions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-probability and entropy."""
        log_std, branches = self._net.log_std, self._net.spec.branches
        continuous = len(log_std)
        noise = (actions[:, :continuous] - outputs[:, :continuous]) * (-log_std).exp()
        constant = (log_std + HALF_LOG_TAU).sum()
        log_prob = -0.5 * noise.square().sum(1) - constant
        entropy = (0.5 * continuous + constant).expand(len(outputs))
        logits = outputs[:, continuous:]
        if mask.shape[1]:
            logits = logits.masked_fill(~mask, MASKED_LOGIT)
        for column, branch in enumerate(logits.split(branches, 1) if branches else (), continuous):
            log_p = branch.log_softmax(1)
            log_prob = log_prob + log_p.gather(1, actions[:, column, None].long())[:, 0]
            entropy = entropy - (log_p.exp() * log_p).sum(1)
        return log_prob, entropy

    def weights(self) -> dict[str, Array]:
        return self._net.weights()

    def optimizer_state(self) -> dict[str, Array]:
        steps = torch.stack([state["step"] for state in self._optimizer.state.values()]).max()
        return downloaded(self._moments() | {"steps": steps.long()[None]}, self._net.device)

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        saved = optimizer or {}
        for name, moment in self._moments().items():
            moment.copy_(torch.from_numpy(saved[name])) if name in saved else moment.zero_()
        for name, parameter in self._trained.items():
            steps = int(saved["steps"][0]) if f"mean.{name}" in saved else 0
            self._optimizer.state[parameter]["step"].fill_(steps)

    def close(self) -> None:
        vars(self).pop("_step", None)  # It refers back to us, and would keep the device's memory.

    def _moments(self) -> dict[str, Tensor]:
        return {
            prefix + name: self._optimizer.state[parameter][key]
            for name, parameter in self._trained.items()
            for prefix, key in _MOMENTS.items()
        }

    def _upload(self, array: Array) -> Tensor:
        return uploaded(array, self._net.device)
