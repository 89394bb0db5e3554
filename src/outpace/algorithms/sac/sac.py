"""SAC's networks and loss, in PyTorch. `kernels.py` has the same loss in compiled code."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from outpace.algorithms import sac
from outpace.algorithms.off_policy_torch import Transitions
from outpace.algorithms.sac.head import SUPPORT, SUPPORT_END, split_outputs
from outpace.nn.atoms import project
from outpace.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace.utils.jit import Array


class _Sample(NamedTuple):
    continuous: Tensor
    log_prob: Tensor  # Of the continuous actions.
    one_hots: Tensor
    logits: Tensor  # With the mask applied.


class SAC:
    metrics: tuple[str, ...] = sac.METRICS
    largest_value = sac.LARGEST_VALUE
    priority_exponent = 0.0

    def __init__(self, network: NetworkSpec, device: str, seed: int) -> None:
        self.net = TorchNetwork(network, device, seed)
        self._continuous, self._branches = network.spec.continuous_size, network.spec.branches
        twin_critic = TorchNetwork(network, device, seed + 1).critic
        self._log_temperature = nn.Parameter(
            torch.full((1,), math.log(sac.INITIAL_TEMPERATURE), dtype=torch.float32, device=device)
        )
        self.extra: nn.Module = nn.ParameterDict({"log_temperature": self._log_temperature})
        self.extra.add_module("twin", twin_critic)
        self.online: nn.Module = nn.ModuleList([self.net.critic, twin_critic])
        self.target: nn.Module = copy.deepcopy(self.online)
        self.normalized = self.net.actor, self.net.critic, twin_critic
        self._support = torch.from_numpy(SUPPORT).to(device)
        # For each choice, its branch and its index in that branch.
        branch = np.repeat(np.arange(len(self._branches)), self._branches)
        self._branch = torch.from_numpy(branch).to(device)
        index = [k for size in self._branches for k in range(size)]
        self._index = torch.tensor(index, dtype=torch.int64, device=device)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        return sac.draw_noise(self.net.spec, rows, rng)

    def backward(self, batch: Transitions) -> tuple[list[Tensor], Tensor]:
        temperature = self._log_temperature.detach().exp()[0]
        encoded, next_features = self._features(batch)
        features = encoded.detach().requires_grad_(encoded.requires_grad)
        with torch.no_grad():
            target = self._target_distribution(batch, next_features)
        log_probs = _logits(self.online, features, *self._parts(batch.action)).log_softmax(2)
        errors = -(target * log_probs).sum(2).mean(0)
        value_weight, encoder_share = batch.loss_weights
        value_loss = value_weight * errors.mean()
        value_loss.backward()

        # As a rule only the critics train the encoder. The actor would make its features drift.
        may_share = bool(batch.expert_action.shape[1]) or self.net.spec.has_critic_only
        seen = features.detach().requires_grad_(encoded.requires_grad and may_share)
        policy_loss, entropy = self._backward_actor(batch, seen, temperature)
        if features.grad is not None:
            encoded.backward(
                features.grad if seen.grad is None else features.grad + encoder_share * seen.grad
            )
        if not self._continuous:
            temperature = torch.full_like(temperature, sac.CHOICE_TEMPERATURE)
        return [policy_loss, value_loss, entropy, temperature], errors

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        return {}  # SAC explores by sampling its actions.

    def _features(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Of the observations, and of the next ones, which get no gradient."""
        net, features = self.net, self.net.encode(batch.obs, batch.shifts[0])
        if not net.memory_size:
            with torch.no_grad():
                return features, net.encode(batch.next_obs, batch.shifts[1])
        sequences = batch.positions.shape[2]
        empty_memory = features.new_zeros(sequences, net.memory_size)
        features = net.unroll(
            features, empty_memory, np.full(len(features) // sequences, sequences)
        )
        return features[batch.positions[0].ravel()], features.detach()[batch.positions[1].ravel()]

    def _target_distribution(self, batch: Transitions, features: Tensor) -> Tensor:
        """It has no entropy bonus, which would make a long episode look better or worse."""
        action = self._sample(features, batch.next_invalid_actions, batch.noise[0])
        probs = _logits(self.target, features, action.continuous, action.one_hots).softmax(2)
        q = probs @ self._support
        first_weight = torch.where(q[0] <= q[1], sac.PESSIMISM, 1 - sac.PESSIMISM)
        mixture = probs[1].lerp(probs[0], first_weight[:, None].to(probs.dtype))
        returns = batch.reward[:, None] + batch.discount[:, None] * self._support
        target: Tensor = project(mixture, returns, SUPPORT_END)
        return target

    def _backward_actor(
        self, batch: Transitions, seen: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = slice(None, None, sac.ACTOR_STRIDE)
        invalid_actions, noise = batch.invalid_actions[rows], batch.noise[:, rows]
        action = self._sample(seen[rows], invalid_actions, noise[1])

        def value_of(one_hots: Tensor) -> Tensor:
            """To the actor, an action is worth less the further it is from the expert's."""
            q = self._q_values(seen[rows].detach(), action.continuous, one_hots)
            if not batch.expert_action.shape[1]:
                return q
            continuous, choices = self._parts(batch.expert_action[rows])
            distance = (action.continuous - continuous).square().sum(1)
            distance = distance + (one_hots * (1 - choices)).sum(1)
            return q - sac.IMITATION_COST * batch.imitation[rows] * distance

        q = value_of(action.one_hots)
        loss = policy_loss = (temperature * action.log_prob - q).mean()
        entropy = -action.log_prob.detach().mean()
        excess = entropy / self._continuous - sac.TARGET_ENTROPY if self._continuous else 0.0
        loss = loss + self._log_temperature[0] * excess
        if self._branches:
            keys = noise[2, :, self._continuous :].masked_fill(invalid_actions, MASKED_LOGIT)
            least_odds = sac.least_odds(self.net.spec) * batch.scarcity
            loss = loss + self._choice_loss(value_of, action, q.detach(), keys, least_odds)
            entropy = entropy + self._entropy(action.logits.detach()).mean()
        trained = *self.net.actor.parameters(), self._log_temperature
        loss.backward(inputs=[*trained, seen] if seen.requires_grad else trained)
        return policy_loss, entropy

    def _choice_loss(
        self, value_of: Callable[[Tensor], Tensor], action: _Sample, q: Tensor, keys: Tensor,
        least_odds: Tensor,
    ) -> Tensor:  # fmt: skip
        """Compare the action with one that makes another choice, the one with the largest key.

        The odds between the two are fitted to those of the soft-optimal policy. Unlike a policy
        gradient, this does not vanish for a choice that the policy has given up.
        """
        keys = keys + MASKED_LOGIT * action.one_hots
        other = keys.argmax(1, keepdim=True)
        exists = keys.amax(1) > MASKED_LOGIT / 2
        taken = action.one_hots * (self._branch == self._branch[other])
        change = torch.zeros_like(taken).scatter_(1, other, 1.0) - taken
        with torch.no_grad():
            gain = value_of(action.one_hots + change) - q
        log_odds = (action.logits * change).sum(1)
        wanted = (gain / sac.CHOICE_TEMPERATURE).sigmoid().clamp(least_odds, 1 - least_odds)
        losses = binary_cross_entropy_with_logits(log_odds, wanted, reduction="none")
        return (exists * (gain.abs() + sac.CHOICE_TEMPERATURE) * losses).mean()

    def _sample(self, features: Tensor, invalid_actions: Tensor, noise: Tensor) -> _Sample:
        mean, log_std, logits = split_outputs(
            self.net.outputs(features), self._continuous, torch.tanh
        )
        normal, gumbel = noise.tensor_split([self._continuous], dim=1)
        unsquashed = mean + log_std.exp() * normal
        # The logarithm of tanh's slope, in a form that cannot overflow.
        log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
        log_prob = -0.5 * normal.square() - log_std - HALF_LOG_TAU - log_slope
        logits, one_hots = logits.masked_fill(invalid_actions, MASKED_LOGIT), gumbel
        if self._branches:
            branches = (logits + gumbel).split(self._branches, 1)
            choices = torch.stack([branch.argmax(1) for branch in branches], 1)
            one_hots = (choices[:, self._branch] == self._index).float()
        return _Sample(unsquashed.tanh(), log_prob.sum(1), one_hots, logits)

    def _parts(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """The continuous actions, and the choices as one-hot vectors."""
        continuous, choices = action.tensor_split([self._continuous], dim=1)
        return continuous, (choices[:, self._branch] == self._index).float()

    def _entropy(self, logits: Tensor) -> Tensor:
        log_probs = torch.cat([each.log_softmax(1) for each in logits.split(self._branches, 1)], 1)
        return -(log_probs.exp() * log_probs).sum(1)

    def _q_values(self, *inputs: Tensor) -> Tensor:
        return (_logits(self.online, *inputs).softmax(2) @ self._support).mean(0)


def _logits(critics: nn.Module, *inputs: Tensor) -> Tensor:
    """By critic, row and atom."""
    joined = torch.cat(inputs, dim=1)
    return torch.stack([critic(joined) for critic in critics.children()])
