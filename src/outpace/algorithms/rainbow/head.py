"""Rainbow's action head: a distribution of returns for each action, in duelling form.

With several discrete branches, each combination of their choices counts as one action.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outpace.data.rollout import Rollout
from outpace.nn.atoms import expected
from outpace.nn.distribution import MASKED_LOGIT
from outpace.nn.heads import Forward, Layout
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace_worker.spec import Spec

ATOMS = 51
SUPPORT = np.linspace(-1, 1, ATOMS, dtype=np.float32)  # The atoms' returns, in the critic's units.
_EPSILON = 0.2  # When a trained policy is asked to sample. Training explores with noisy weights.


class DistributionalQHead:
    """The actor outputs the state's atoms, and then each action's.

    Only `critic_only` adds a critic. It has the same outputs, and gives the actor its targets.
    """

    value_needs_mask = True

    def __init__(self, spec: Spec) -> None:
        outputs = (1 + math.prod(spec.branches)) * ATOMS
        self.layout = Layout(
            outputs, has_critic=spec.has_critic_only, layer_norm=True, critic_outputs=outputs
        )
        self._choices = choices_by_action(spec.branches)
        # For epsilon-greedy sampling: the logit of each other choice, when the best one's is zero.
        probs = _EPSILON / np.repeat(spec.branches, spec.branches)
        self._epsilon_logits = np.log(probs / (1 - _EPSILON + probs))

    def act(self, outputs: Array, rollout: Rollout, start: int, sampler: Sampler) -> None:
        invalid_actions = rollout.invalid_actions[start : start + len(outputs)]
        q_values = self._q_values(outputs, invalid_actions)
        is_best = q_values == q_values.max(axis=1, keepdims=True)
        # A new policy gives every action the same value, and then picks among them at random.
        is_tied = (is_best == np.isfinite(q_values)).all(axis=1, keepdims=True)
        is_chosen = np.where(is_tied, ~invalid_actions, self._choices[q_values.argmax(axis=1)] > 0)
        others = self._epsilon_logits if sampler.is_evaluating else MASKED_LOGIT
        sampler.sample(np.where(is_chosen, 0, others).astype(np.float32), rollout, start)

    def value(
        self, features: Array, actor: Forward, critic: Forward, invalid_actions: Array
    ) -> Array:
        """A state's value is that of its best allowed action."""
        return np.asarray(self._q_values(actor(features), invalid_actions).max(axis=1))

    def export(self, log_std: Any, outputs: Any, allowed: Any, sample: bool) -> tuple[Any, Any]:
        import torch

        support, choices, choices_transposed, others = (
            torch.tensor(array, dtype=torch.float32)
            for array in (SUPPORT, self._choices, self._choices.T, self._epsilon_logits)
        )
        q_values = (duelling_logits(outputs).softmax(2) * support).sum(2)
        if allowed is not None:
            q_values = q_values + (1 - allowed.float()) @ choices_transposed * MASKED_LOGIT
        return None, (1 - choices.index_select(0, q_values.argmax(1))) * others

    def _q_values(self, outputs: Array, invalid_actions: Array) -> Array:
        q_values = expected(duelling_logits(outputs), SUPPORT)
        return np.where(invalid_actions @ self._choices.T > 0, -np.inf, q_values)


def choices_by_action(branches: list[int]) -> Array:
    """A row for each action and a column for each choice, with a 1 where the action makes it."""
    picks = np.indices(branches).reshape(len(branches), -1)
    return np.hstack([np.eye(n, dtype=np.float32)[p] for n, p in zip(branches, picks, strict=True)])


def duelling_logits(outputs: Any) -> Any:
    """The logits by row, action and atom, from a NumPy array or a tensor."""
    parts = outputs.reshape(outputs.shape[0], outputs.shape[1] // ATOMS, ATOMS)
    value, advantages = parts[:, :1], parts[:, 1:]
    return value - advantages.mean(1)[:, None] + advantages
