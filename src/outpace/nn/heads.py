"""What SAC's and Rainbow's outputs mean. Their learners call the generic functions on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from outpace.nn.distribution import LOG_STD_RANGE, MASKED_LOGIT
from outpace.nn.policy import ATOMS, NetworkSpec
from outpace.utils.jit import Array

SUPPORT = np.linspace(-1, 1, ATOMS, dtype=np.float32)  # In the critic's units.
_LOG_STD_BIAS = math.atanh(0.4)  # At an output of zero, squashed actions are close to uniform.


def squashed_log_std(spread: Any, tanh: Callable[[Any], Any]) -> Any:
    low, high = LOG_STD_RANGE
    return low + (high - low) / 2 * (1 + tanh(spread + _LOG_STD_BIAS))


@cache
def combinations(*branches: int) -> Array:
    """Rainbow's actions, each a row with its pick in every branch."""
    return np.indices(branches).reshape(len(branches), -1).T.copy()


@cache
def choices_made(*branches: int) -> Array:
    """The same, with a column for each choice as in a mask, and a 1 where it is picked."""
    picks = zip(branches, combinations(*branches).T, strict=True)
    return np.hstack([np.eye(count, dtype=np.float32)[picked] for count, picked in picks])


def duelling_logits(outputs: Any) -> Any:
    """By action and atom. The outputs are the state's atoms, and then each action's advantage."""
    parts = outputs.reshape(outputs.shape[0], outputs.shape[1] // ATOMS, ATOMS)
    value, advantages = parts[:, :1], parts[:, 1:]
    return value - advantages.mean(1)[:, None] + advantages


def squashed_actions(outputs: Array, noise: Array | float) -> Array:
    mean, spread = np.split(outputs, 2, axis=1)
    return np.asarray(np.tanh(mean + np.exp(squashed_log_std(spread, np.tanh)) * noise))


def action_values(outputs: Array, invalid_actions: Array, made: Array) -> Array:
    logits = duelling_logits(outputs)
    odds = np.exp(logits - logits.max(axis=2, keepdims=True))
    # Not a matrix product, which may round equal rows differently and so break a tie.
    values = (odds * SUPPORT).sum(axis=2) / odds.sum(axis=2)
    return np.where(invalid_actions @ made.T > 0, -np.inf, values)


def best_choices(outputs: Array, invalid_actions: Array, made: Array) -> Array:
    """Those of the best action. For a new policy every action is as good, and so is each choice."""
    values = action_values(outputs, invalid_actions, made)
    is_best = values == values.max(axis=1, keepdims=True)
    is_indifferent = (is_best == np.isfinite(values)).all(axis=1, keepdims=True)
    return np.where(is_indifferent, ~invalid_actions, made[values.argmax(axis=1)] > 0)


def epsilon_logits(epsilon: float, branches: list[int]) -> Array | float:
    """For each choice, its logit if it is not the best one, whose logit is zero."""
    if not epsilon:
        return MASKED_LOGIT
    chances = epsilon / np.repeat(branches, branches)
    return np.asarray(np.log(chances / (1 - epsilon + chances)))


def state_values(
    network: NetworkSpec,
    features: Array,
    mlps: list[Callable[[Array], Array]],
    invalid_actions: Array,
) -> Array:
    """Off policy, a state is worth what its greedy action is."""
    if network.algo == "rainbow":
        made = choices_made(*network.spec.branches)
        return np.asarray(action_values(mlps[0](features), invalid_actions, made).max(axis=1))
    if network.algo == "sac":
        features = np.concatenate([features, squashed_actions(mlps[0](features), 0.0)], axis=1)
    return mlps[1](features)[:, 0]
