"""SAC's action head: a Gaussian whose samples go through tanh, and a categorical for each branch.

The critic reads the continuous actions and each branch's choice as a one-hot vector. It outputs a
distribution of returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from outpace.data.rollout import Rollout
from outpace.nn.atoms import expected
from outpace.nn.distribution import LOG_STD_RANGE
from outpace.nn.heads import Forward, Layout
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

LOG_STD_BIAS = math.atanh(0.4)  # With this, outputs of zero give nearly uniform actions.
ATOMS = 64  # A multiple of the width that the compiled matrix product is fastest with.
SUPPORT_END = 12.6  # A quarter above the largest return so far, for a better policy.
SUPPORT = np.linspace(-SUPPORT_END, SUPPORT_END, ATOMS, dtype=np.float32)


class SquashedGaussianHead:
    """The actor outputs the means, the raw log standard deviations, and then the logits."""

    def __init__(self, spec: Spec) -> None:
        self._continuous, self._branches = spec.continuous_size, spec.branches
        self.value_needs_mask = bool(spec.branches)
        self.layout = Layout(
            outputs=2 * spec.continuous_size + sum(spec.branches),
            critic_action_inputs=spec.continuous_size + sum(spec.branches),
            critic_outputs=ATOMS,
            layer_norm=True,
            compact_features=True,
        )

    def act(self, outputs: Array, rollout: Rollout, start: int, sampler: Sampler) -> None:
        mean, log_std, logits = split_outputs(outputs, self._continuous, np.tanh)
        # With means of zero, the sampler's continuous actions are standard normal noise.
        sampler.sample(np.hstack([np.zeros_like(mean), logits]), rollout, start, holds_ties=True)
        noise = rollout.actions[start : start + len(outputs), : self._continuous]
        sampler.set_continuous_actions(np.tanh(mean + np.exp(log_std) * noise), rollout, start)

    def value(
        self, features: Array, actor: Forward, critic: Forward, invalid_actions: Array
    ) -> Array:
        """A state's value is the first critic's value of the greedy action."""
        mean, _, logits = split_outputs(actor(features), self._continuous, np.tanh)
        branches = np.hsplit(np.where(invalid_actions, -np.inf, logits), np.cumsum(self._branches))
        one_hots = (np.arange(b.shape[1]) == b.argmax(axis=1)[:, None] for b in branches[:-1])
        return expected(critic(np.hstack([features, np.tanh(mean), *one_hots])), SUPPORT)

    def export(self, log_std: Any, outputs: Any, allowed: Any, sample: bool) -> tuple[Any, Any]:
        import torch

        if not self._continuous:
            return None, outputs
        action, log_std, logits = split_outputs(outputs, self._continuous, torch.tanh)
        if sample:
            action = action + log_std.exp() * torch.randn_like(action)
        return action.tanh(), logits


def split_outputs(outputs: Any, size: int, tanh: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """The means, the log standard deviations and the logits. Pass NumPy's `tanh`, or PyTorch's."""
    low, high = LOG_STD_RANGE
    log_std = low + (high - low) / 2 * (1 + tanh(outputs[:, size : 2 * size] + LOG_STD_BIAS))
    return outputs[:, :size], log_std, outputs[:, 2 * size :]
