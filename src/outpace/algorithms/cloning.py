"""Behaviour cloning for the on-policy learner. The loss is here twice, as PPO's is.

The clone must go on exploring, or it could never find anything better. So the noise on continuous
actions is left alone, and a few of the expert's choices are replaced with random ones.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outpace.algorithms.on_policy_backend import Batch, Loss, LossInputs, OnPolicyBackend
from outpace.algorithms.on_policy_compiled import (
    ActionColumns,
    FitSettings,
    count_minibatches,
    log_std_of,
    minibatch_rows,
)
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.recent_rollouts import joined
from outpace.data.rollout import Rollout
from outpace.data.sequences import shuffled_in_chunks
from outpace.nn.compiled.mlp import BLOCK, Trainable, adam_step, backward, forward_rows
from outpace.nn.distribution import (
    action_parts,
    in_policy_units,
    log_prob_and_entropy,
    log_prob_backward,
)
from outpace.utils.jit import Array, helper, kernel

MINIBATCH = 64
_RANDOM_LABELS = 0.04  # The share of choices that is replaced, so that the others are still tried.
_MAX_BYTES = 2**30  # Of the steps that an expert has labelled. The oldest then go.


class Cloning:
    """Keeps the steps that have an expert's action, and fits the actor to them."""

    def __init__(self, config: Config, backend: OnPolicyBackend) -> None:
        self._config, self._backend = config, backend
        self._demonstrations: list[Rollout] = []
        self._labelled: list[Rollout] = []

    def add_demonstration(self, rollout: Rollout) -> None:
        self._demonstrations.append(_with_experts_actions(rollout))

    def add_labelled(self, rollout: Rollout) -> None:
        self._labelled.append(_with_experts_actions(joined([rollout])))
        room = _MAX_BYTES // Rollout.row_bytes(rollout.spec, rollout.rnn_state.shape[1])
        while len(self._labelled) > 1 and sum(each.size for each in self._labelled) > room:
            del self._labelled[0]

    def clear(self) -> None:
        self._demonstrations, self._labelled = [], []

    def fit(
        self, steps: int, normalizer: Normalizer, learning_rate: float, rng: np.random.Generator
    ) -> dict[str, float]:
        """Take so many gradient steps."""
        rollout = self._sample(steps * MINIBATCH, rng)
        _smooth_labels(rollout, rng)
        rows, config = rollout.steps(), self._config
        epochs = math.ceil(steps * MINIBATCH / len(rows))
        length = min(len(rows), steps * MINIBATCH)
        longest = config.memory_steps if config.recurrent else 1
        minibatches = math.ceil(length / MINIBATCH)
        unused = np.zeros(rollout.size)
        batch = Batch(
            order=np.ascontiguousarray(
                shuffled_in_chunks(rollout, longest, epochs, rng)[:, :length]
            ),
            edges=np.arange(minibatches + 1, dtype=np.int64) * length // minibatches,
            log_prob=unused,
            advantage=unused,
            target=unused,
            weight=rollout["weight"].astype(np.float64),
        )
        self._backend.load_rollout(rollout, normalizer)
        return {"imitation_loss": self._backend.fit(batch, _LOSS, learning_rate)["imitation_loss"]}

    def _sample(self, rows: int, rng: np.random.Generator) -> Rollout:
        """Whole rollouts, since a frame stack or a memory needs the steps before each one."""
        kept, chosen = self._demonstrations + self._labelled, []
        for index in rng.permutation(len(kept)).tolist():
            chosen.append(kept[index])
            if (rows := rows - kept[index].size) <= 0:
                break
        return joined(chosen)


def _with_experts_actions(rollout: Rollout) -> Rollout:
    """Change the rollout so that a step with no such action has no weight."""
    labels = in_policy_units(action_parts(rollout.spec), rollout.labels())
    rollout["weight"][:] = is_labelled = ~np.isnan(labels[:, 0])
    rollout.actions[: rollout.size][is_labelled] = labels[is_labelled]
    return rollout


def _smooth_labels(rollout: Rollout, rng: np.random.Generator) -> None:
    spec = rollout.spec
    keys = rng.uniform(1, 2, rollout.invalid_actions.shape) * ~rollout.invalid_actions
    branches = np.hsplit(keys, np.cumsum(spec.branches))[:-1]
    for column, branch in enumerate(branches, spec.continuous_size):
        rows = np.flatnonzero(rng.random(rollout.size) < _RANDOM_LABELS / len(branches))
        rollout.actions[rows, column] = branch[rows].argmax(axis=1)


def _cloning_loss(step: LossInputs, config: Config) -> tuple[Any, list[Any]]:
    return -step.log_prob, [-step.log_prob]


@helper
def _add_gradient(
    net: Trainable, inputs: Array, rows: Array, share: float, batch: Batch, columns: ActionColumns
) -> float:
    branches, actions, invalid_actions = columns
    log_std, outputs = log_std_of(net.parameters, columns), forward_rows(net, inputs, rows)
    log_prob, _ = log_prob_and_entropy(outputs, log_std, branches, actions, invalid_actions, rows)
    d_log_prob, d_entropy, loss = np.empty(len(rows)), np.zeros(len(rows)), 0.0
    for i, row in enumerate(rows):
        weight = share * batch.weight[row]
        d_log_prob[i] = -weight
        loss -= weight * log_prob[i]
    unused = np.zeros_like(log_std)
    log_prob_backward(outputs, log_std, branches, actions, rows, d_log_prob, d_entropy, unused)
    backward(net, len(rows))
    return loss


@kernel
def _fit_actor(
    net: Trainable, inputs: Array, batch: Batch, settings: FitSettings, columns: ActionColumns
) -> tuple[float, ...]:
    total_loss = total_norm = 0.0
    for step in range(count_minibatches(batch)):
        minibatch = minibatch_rows(batch, step)
        for first in range(0, len(minibatch), BLOCK):
            rows, share = minibatch[first : first + BLOCK], 1 / len(minibatch)
            total_loss += _add_gradient(net, inputs, rows, share, batch, columns)
        adam_steps = settings.adam_steps + step + 1
        total_norm += adam_step(net, adam_steps, settings.learning_rate, settings.max_grad_norm)
    return total_loss, total_norm


@kernel
def _add_gradients(
    actor: Trainable, critic: Trainable, inputs: Array, rows: Array, share: float, batch: Batch,
    settings: FitSettings, columns: ActionColumns, sums: Array,
) -> None:  # fmt: skip
    sums[0] += _add_gradient(actor, inputs, rows, share, batch, columns)


_LOSS = Loss(
    function=_cloning_loss,
    metrics=("imitation_loss",),
    fit_actor=_fit_actor,
    fit_critic=lambda *_: (0.0,),
    add_gradients=_add_gradients,
    is_cloning=True,
)
