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
    add_critic_gradient,
    count_minibatches,
    log_std_of,
    minibatch_rows,
)
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.recent_rollouts import joined
from outpace.data.returns import advantages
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

_MINIBATCH = 64
_RANDOM_LABELS = 0.04  # The share of choices that is replaced, so that the others are still tried.
_MAX_BYTES = 2**30  # Of the steps that an expert has labelled. The oldest then go.


class Cloning:
    """Keeps the steps that have an expert's action, and fits the actor to them."""

    def __init__(self, config: Config, backend: OnPolicyBackend) -> None:
        self._config, self._backend = config, backend
        self._demonstrations: list[Rollout] = []
        self._labelled: list[Rollout] = []
        self._has_rewards = True

    def add_demonstration(self, rollout: Rollout, has_rewards: bool) -> None:
        self._demonstrations.append(_with_experts_actions(rollout))
        self._has_rewards &= has_rewards

    def add_labelled(self, rollout: Rollout) -> None:
        self._labelled.append(_with_experts_actions(joined([rollout])))
        room = _MAX_BYTES // Rollout.row_bytes(rollout.spec, rollout.rnn_state.shape[1])
        while len(self._labelled) > 1 and sum(each.size for each in self._labelled) > room:
            del self._labelled[0]

    def clear(self) -> None:
        self._demonstrations, self._labelled = [], []

    def fit(
        self, steps: int, normalizer: Normalizer, learning_rate: float, fits_critic: bool,
        rng: np.random.Generator,
    ) -> tuple[float, Normalizer]:  # fmt: skip
        """Take so many gradient steps. Return the actor's loss, and the next normaliser."""
        samples, config = steps * _MINIBATCH, self._config
        rollout = self._sample(samples, rng)
        _smooth_labels(rollout, rng)
        rows = rollout.steps()
        # A critic that is not fitted keeps its values, while a shared encoder changes under it.
        target = self._backend.load_rollout(rollout, normalizer).astype(np.float64)
        if fits_critic and self._has_rewards:
            # With lambda below 1, it would take many updates to see the end of an episode. Until
            # then, the actor would give up the clone's return for early rewards.
            values, clip = normalizer.unscale_values(target), config.reward_clip or math.inf
            returns = values + advantages(rollout.table, values, config.gamma, 1.0, clip)
            normalizer = normalizer.for_a_new_task(False).with_returns(returns, rows)
            target = normalizer.scale_returns(returns)
        epochs, length = math.ceil(samples / len(rows)), min(len(rows), samples)
        longest = config.memory_steps if config.recurrent else 1
        minibatches = math.ceil(length / _MINIBATCH)
        batch = Batch(
            order=shuffled_in_chunks(rollout, longest, epochs, rng)[:, :length].copy(),
            edges=np.arange(minibatches + 1, dtype=np.int64) * length // minibatches,
            log_prob=np.zeros(rollout.size),
            advantage=np.zeros(rollout.size),
            target=target,
            weight=rollout["weight"].astype(np.float64),
        )
        return self._backend.fit(batch, _LOSS, learning_rate)["imitation_loss"], normalizer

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
    value_loss = (step.value - step.target).square()
    return config.value_weight * value_loss - step.log_prob, [-step.log_prob, value_loss]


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
    sums[1] += add_critic_gradient(critic, inputs, rows, share, batch, settings)


_LOSS = Loss(
    function=_cloning_loss,
    metrics=("imitation_loss", "value_loss"),
    fit_actor=_fit_actor,
    add_gradients=_add_gradients,
    trains_noise=False,
)
