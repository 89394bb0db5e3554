"""SAC's action head: a Gaussian whose samples go through tanh."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from outpace.data.rollout import Rollout
from outpace.nn.distribution import LOG_STD_RANGE
from outpace.nn.heads import Forward, Layout
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

LOG_STD_BIAS = math.atanh(0.4)  # With this, outputs of zero give nearly uniform actions.


class SquashedGaussianHead:
    """The actor outputs the means, and then the raw log standard deviations."""

    value_needs_mask = False

    def __init__(self, spec: Spec) -> None:
        self.layout = Layout(
            outputs=2 * spec.continuous_size,
            critic_action_inputs=spec.continuous_size,
            layer_norm=True,
            compact_features=True,
        )

    def act(self, outputs: Array, rollout: Rollout, start: int, sampler: Sampler) -> None:
        noise = sampler.normal_noise(len(outputs), rollout, start)
        sampler.set_continuous_actions(_squashed(outputs, noise), rollout, start)

    def value(
        self, features: Array, actor: Forward, critic: Forward, invalid_actions: Array
    ) -> Array:
        """A state's value is the first critic's value of the greedy action."""
        greedy_action = _squashed(actor(features), 0.0)
        return critic(np.concatenate([features, greedy_action], axis=1))[:, 0]

    def export(self, log_std: Any, outputs: Any, allowed: Any, sample: bool) -> tuple[Any, Any]:
        import torch

        action, log_std = mean_and_log_std(outputs, torch.tanh)
        if sample:
            action = action + log_std.exp() * torch.randn_like(action)
        return action.tanh(), None


def mean_and_log_std(outputs: Any, tanh: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The Gaussian that the outputs stand for. Pass NumPy's `tanh`, or PyTorch's."""
    size, (low, high) = outputs.shape[1] // 2, LOG_STD_RANGE
    return outputs[:, :size], low + (high - low) / 2 * (1 + tanh(outputs[:, size:] + LOG_STD_BIAS))


def _squashed(outputs: Array, noise: Array | float) -> Array:
    mean, log_std = mean_and_log_std(outputs, np.tanh)
    return np.asarray(np.tanh(mean + np.exp(log_std) * noise))
