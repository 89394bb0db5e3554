"""Action heads. A head gives the networks' shapes, and turns their outputs into actions and values.

Training, evaluation, the viewer's values and export all use the algorithm's one head. Tensors are
typed `Any` here, because this module must not import PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from outpace.data.rollout import Rollout
from outpace.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

Forward = Callable[[Array], Array]  # Runs an MLP.


class Layout(NamedTuple):
    """The shape of an algorithm's networks, apart from what the user sets."""

    outputs: int  # The width of the actor's last layer.
    log_stds: int = 0  # How many log standard deviations are learnt as weights of their own.
    has_critic: bool = True
    critic_action_inputs: int = 0  # A Q critic reads this many action values after the features.
    layer_norm: bool = False  # Hidden layers use layer norm and ReLU if true, and else tanh.
    compact_features: bool = False  # The Nature CNN ends in a few bounded features if true.
    critic_outputs: int = 1


class Head(Protocol):
    """A head is built from the env's `Spec`."""

    layout: Layout
    value_needs_mask: bool  # Whether a state's value depends on which actions are allowed.

    def act(self, outputs: Array, rollout: Rollout, start: int, sampler: Sampler) -> None:
        """Choose the actions of the rows from `start` on. The sampler writes them."""

    def value(
        self, features: Array, actor: Forward, critic: Forward, invalid_actions: Array
    ) -> Array:
        """Each row's state value, in the critic's units."""

    def export(self, log_std: Any, outputs: Any, allowed: Any, sample: bool) -> tuple[Any, Any]:
        """What `act` does, on tensors: the continuous actions, and the logits of discrete ones.

        Either may be None if there are no such actions. The caller masks the logits and picks from
        them. `allowed` is the action mask, or None. Use only operators of ONNX's opset 9.
        """


class OnPolicyHead(Head, Protocol):
    def log_prob_and_entropy(
        self, log_std: Any, outputs: Any, actions: Any, invalid_actions: Any
    ) -> tuple[Any, Any]:
        """Each row's log-probability and entropy, as tensors."""


class ActorCriticHead:
    """A Gaussian for the continuous actions, a categorical for each branch, and a V critic.

    The actor outputs the means, and then the logits. `distribution.py` is the compiled form.
    """

    value_needs_mask = False

    def __init__(self, spec: Spec) -> None:
        self._continuous, self._branches = spec.continuous_size, spec.branches
        self.layout = Layout(self._continuous + sum(self._branches), log_stds=self._continuous)

    def act(self, outputs: Array, rollout: Rollout, start: int, sampler: Sampler) -> None:
        sampler.sample(outputs, rollout, start)

    def value(
        self, features: Array, actor: Forward, critic: Forward, invalid_actions: Array
    ) -> Array:
        return critic(features)[:, 0]

    def export(self, log_std: Any, outputs: Any, allowed: Any, sample: bool) -> tuple[Any, Any]:
        import torch

        action, logits = outputs[:, : self._continuous], outputs[:, self._continuous :]
        if sample and self._continuous:
            action = action + log_std.exp() * torch.randn_like(action)
        return action, logits

    def log_prob_and_entropy(
        self, log_std: Any, outputs: Any, actions: Any, invalid_actions: Any
    ) -> tuple[Any, Any]:
        continuous, branches = self._continuous, self._branches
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
