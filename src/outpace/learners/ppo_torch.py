"""PPO's update in PyTorch. Nothing is read back from the device until the last minibatch."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from outpace.jit import Array
from outpace.learners.ppo import LOG_RATIO_LIMIT, Batch, PPOConfig
from outpace.machine import Cores
from outpace.normalize import Normalizer
from outpace.policies.contract import Network
from outpace.policies.distribution import HALF_LOG_TAU, LOG_STD_RANGE, MASKED_LOGIT
from outpace.policies.mlp import ADAM_BETAS, ADAM_EPSILON
from outpace.policies.pytorch import TorchNetwork
from outpace.rollout import Rollout

_MOMENTS = {"mean.": "exp_avg", "square.": "exp_avg_sq"}  # Our names, and PyTorch's.


class TorchBackend:
    def __init__(
        self, network: Network, config: PPOConfig, seed: int, device: str, cores: Cores
    ) -> None:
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
            self._trained.values(), betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=device != "mps"
        )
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
        blocks = torch.arange(size, device=self._net.device).split(self._config.minibatch)
        heads = [(self._net.outputs(x), self._net.values(x)) for x in map(self._encode, blocks)]
        self._rows["outputs"], values = map(torch.cat, zip(*heads, strict=True))
        return values.cpu().numpy()

    @torch.no_grad()
    def log_probs(self, rows: Array) -> Array:
        on_device = self._upload(rows)
        return self._score(self._rows["outputs"][on_device], on_device)[0].cpu().numpy()

    def fit(self, batch: Batch, rate: float) -> Array:
        for name in ("log_prob", "advantage", "target", "weight"):
            self._rows[name] = self._upload(getattr(batch, name).astype(np.float32))
        self._optimizer.param_groups[0]["lr"] = rate
        metrics = []
        with torch.enable_grad():
            for epoch in self._upload(batch.order):
                for first, stop in pairwise(batch.edges.tolist()):
                    metrics.append(self._learn_from(epoch[first:stop]))
        self._rows, self._images = {}, []
        torch.set_num_threads(self._callers_threads)  # The warm-up runs on the thread that acts.
        return torch.stack(metrics).mean(dim=0).cpu().numpy()

    def _learn_from(self, rows: Tensor) -> Tensor:
        config, net = self._config, self._net
        old_log_prob, advantage, target, weight = (
            self._rows[name][rows] for name in ("log_prob", "advantage", "target", "weight")
        )
        features = self._encode(rows)
        log_prob, entropy = self._score(net.outputs(features), rows)

        log_ratio = (log_prob - old_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage)
        value_loss = (net.values(features) - target).square()
        loss = policy_loss - config.entropy * entropy + config.value_weight * value_loss

        self._optimizer.zero_grad()
        (weight * loss).mean().backward()
        actor_norm = torch.nn.utils.clip_grad_norm_(self._actor_side, config.max_grad_norm)
        critic_norm = torch.nn.utils.clip_grad_norm_(self._critic_side, config.max_grad_norm)
        self._optimizer.step()
        with torch.no_grad():
            net.log_std.clamp_(*LOG_STD_RANGE)
            kl, clipped = ratio - 1 - log_ratio, ((ratio - 1).abs() > config.clip).float()
            means = (torch.stack([policy_loss, entropy, kl, clipped, value_loss]) * weight).mean(1)
            return torch.stack([*means[:4], actor_norm, means[4], critic_norm])

    def _encode(self, rows: Tensor) -> Tensor:
        if torch.get_num_threads() != (threads := self._cores.for_learning):
            torch.set_num_threads(threads)  # For this thread alone.
        ages = self._rows["frames"][rows].unbind(1)
        frames = [[images.index_select(0, age) for age in ages] for images in self._images]
        return self._net.encode(self._rows["vector"][rows], frames)

    def _score(self, outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-probability and entropy."""
        log_std, branches = self._net.log_std, self._net.spec.branches
        actions, mask = self._rows["action"][rows], self._rows["mask"][rows]
        continuous = len(log_std)
        noise = (actions[:, :continuous] - outputs[:, :continuous]) * (-log_std).exp()
        constant = (log_std + HALF_LOG_TAU).sum()
        log_prob = -0.5 * noise.square().sum(1) - constant
        entropy = (0.5 * continuous + constant).expand(len(rows))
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
        state, steps = {}, 0
        for name, parameter in self._trained.items():
            adam = self._optimizer.state.get(parameter, {})
            steps = max(steps, int(adam.get("step", 0)))
            for prefix, key in _MOMENTS.items():
                moment = adam.get(key, torch.zeros_like(parameter))
                state[prefix + name] = moment.to("cpu", copy=True).numpy()
        return state | {"steps": np.array([steps], np.int64)}

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        self._net.load_weights(weights)
        self._optimizer.state.clear()
        for name, parameter in self._trained.items():
            if optimizer and f"mean.{name}" in optimizer:
                # The fused step walks memory in order, so moments need their weight's layout.
                self._optimizer.state[parameter] = {
                    key: torch.empty_like(parameter).copy_(self._upload(optimizer[prefix + name]))
                    for prefix, key in _MOMENTS.items()
                } | {"step": self._upload(optimizer["steps"].astype(np.float32))[0]}

    def close(self) -> None:
        pass

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._net.device)
