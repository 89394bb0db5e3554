"""PPO's update and its loss. The loss is here twice: for PyTorch, and compiled for the CPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outpace.algorithms.on_policy import (
    Experience,
    explained_variance,
    returns_and_advantages,
    standardized,
)
from outpace.algorithms.on_policy_backend import Batch, Loss, LossInputs, OnPolicyBackend
from outpace.algorithms.on_policy_compiled import (
    ActionColumns,
    FitSettings,
    add_critic_gradient,
    clamp_log_std,
    count_minibatches,
    log_std_of,
    minibatch_rows,
)
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.sequences import shuffled_in_chunks
from outpace.nn.compiled.mlp import BLOCK, Trainable, adam_step, backward, forward_rows
from outpace.nn.distribution import log_prob_and_entropy, log_prob_backward
from outpace.utils.jit import Array, helper, kernel

_LOG_RATIO_LIMIT = 20.0  # A larger ratio would overflow the gradient, so such a step is ignored.
_NOISE = 0.02  # Advantages this small, as a share of the returns' standard deviation.
_SURVIVAL_STEPS = 512  # In fewer steps, a poor policy can avoid a termination by luck.
_MAX_IMPORTANCE = 2.0  # The largest importance weight of a step from an older policy.
# A near-certain discrete action's alternatives are seldom tried, so no data keeps it in place.
_NEAR_CERTAIN = math.log(0.95)
# Below this it has a penalty. The clip does not stop the entropy bonus, momentum or other states.
_MIN_LOG_RATIO = math.log(0.95)
_MIN_ADVANTAGE_STD = 0.25  # To standardise its advantage by, as a share of the returns'.


def update(
    backend: OnPolicyBackend,
    experience: Experience,
    config: Config,
    learning_rate: float,
    rng: np.random.Generator,
) -> tuple[dict[str, float], Normalizer]:
    rollout, normalizer = experience.rollout, experience.normalizer
    new_rows = experience.rows[: experience.new_steps]
    values = normalizer.unscale_values(backend.load_rollout(rollout, experience.acting_normalizer))
    old_log_prob, importance = _correct_for_lag(backend, experience, config.max_policy_lag)

    ratio = np.minimum(importance, 1.0)  # Where it is 1, V-trace is GAE.
    returns, advantage = returns_and_advantages(experience, values, ratio, config)
    normalizer = normalizer.with_returns(returns, new_rows)
    scaled, std = standardized(advantage, experience, normalizer)
    scaled *= _near_certain_scale(advantage, std, old_log_prob, experience, normalizer)

    minibatches = math.ceil(len(new_rows) / config.minibatch)
    batch = Batch(
        order=_shuffled(experience, config, rng),
        # Equal parts, so that no step is dropped and no minibatch is a small, noisy remainder.
        edges=np.arange(minibatches + 1, dtype=np.int64) * len(new_rows) // minibatches,
        log_prob=old_log_prob,
        advantage=importance * scaled,
        target=normalizer.scale_returns(returns),
        weight=rollout["weight"] * np.sign(importance),
    )
    is_noise = _is_only_noise(std, experience, normalizer)
    actor_rate_scale = 0.0 if is_noise else experience.actor_rate_scale
    metrics = backend.fit(batch, PPO_LOSS, learning_rate, actor_rate_scale)
    metrics["explained_variance"] = explained_variance(values, returns, new_rows)
    return metrics, normalizer


def _near_certain_scale(
    advantage: Array, std: float, log_prob: Array, experience: Experience, normalizer: Normalizer
) -> Array | float:
    """A factor on standardised advantages that keeps small ones of near-certain actions small.

    Once a task is solved they are only the critic's errors, which would undo the policy.
    """
    if not normalizer.enabled or experience.novelty is not None or normalizer.spec.continuous_size:
        return 1.0
    min_std = _MIN_ADVANTAGE_STD * normalizer.return_scale[1]
    if std >= min_std:
        return 1.0
    is_small = np.abs(advantage) < min_std  # A rare, large one is a real reward or penalty.
    return np.where(is_small & (log_prob > _NEAR_CERTAIN), std / min_std, 1.0)


def _is_only_noise(advantage_std: float, experience: Experience, normalizer: Normalizer) -> bool:
    """Whether every step went equally well, as when a balancing task is solved.

    The advantages are then the critic's errors. Standardised, they would undo the policy.
    """
    rollout, rows = experience.rollout, experience.rows
    rewards = rollout["reward"][rows]
    if experience.novelty is not None or np.ptp(rewards) or rollout["terminated"][rows].any():
        return False
    if rewards[0] > 0 and len(rows) >= _SURVIVAL_STEPS:
        return True
    # Without a reward for surviving, the critic's values may still lead toward a distant goal.
    return bool(normalizer.enabled and advantage_std < _NOISE * normalizer.return_scale[1])


def _shuffled(experience: Experience, config: Config, rng: np.random.Generator) -> Array:
    """Each epoch's rows. An epoch is as long as the new rollout, so keeping more costs little."""
    rows, epochs, length = experience.rows, config.epochs, experience.new_steps
    if config.recurrent:
        return shuffled_in_chunks(experience.rollout, config.memory_steps, epochs, rng)[:, :length]
    passes = rng.permuted(np.tile(rows, (math.ceil(epochs * length / len(rows)), 1)), axis=1)
    return passes.ravel()[: epochs * length].reshape(epochs, length)


def _correct_for_lag(
    backend: OnPolicyBackend, experience: Experience, max_policy_lag: int
) -> tuple[Array, Array]:
    """Each row's log-probability under the current policy, and its importance weight.

    Clipping around an older policy that acted would pull the update back toward that policy. So
    the clip is around the current one, and the weight corrects the difference (arXiv 2110.00641).
    """
    rollout, rows, lag = experience.rollout, experience.rows, experience.lag
    log_prob, importance = rollout["log_prob"].copy(), np.ones(rollout.size)
    is_old = (lag > 0) | backend.recompute_log_probs
    is_old[experience.new_steps :] = True
    if len(old := rows[is_old]):
        current = backend.log_probs(old)
        importance[old] = np.exp(np.minimum(current - log_prob[old], math.log(_MAX_IMPORTANCE)))
        importance[rows[lag > max_policy_lag]] = 0.0
        log_prob[old] = current
    return log_prob, importance


def ppo_loss(step: LossInputs, config: Config) -> tuple[Any, list[Any]]:
    """Each step's loss and metrics, as PyTorch tensors."""
    log_ratio = (step.log_prob - step.old_log_prob).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -(ratio * step.advantage).minimum(clipped_ratio * step.advantage)
    if step.is_discrete:
        is_near_certain = step.old_log_prob > _NEAR_CERTAIN
        policy_loss = policy_loss + is_near_certain * (_MIN_LOG_RATIO - log_ratio).relu()
    value_loss = (step.value - step.target).square()
    loss = policy_loss - config.entropy * step.entropy + config.value_weight * value_loss

    approx_kl = ratio.detach() - 1 - log_ratio.detach()
    is_clipped = ((ratio.detach() - 1).abs() > config.clip).float()
    return loss, [policy_loss, step.entropy, approx_kl, is_clipped, value_loss]


# The rest of this file is the same loss in Numba, with its gradient written out.
# tests/algorithms/test_backends.py checks that the two agree.


@helper
def _policy_loss(
    log_ratio: float, advantage: float, clip: float, is_near_certain: bool
) -> tuple[float, ...]:
    """One step's loss, the loss's derivative by the log-probability, and two metrics."""
    is_in_range = abs(log_ratio) <= _LOG_RATIO_LIMIT
    log_ratio = min(max(log_ratio, -_LOG_RATIO_LIMIT), _LOG_RATIO_LIMIT)
    ratio = math.exp(log_ratio)
    gain = ratio * advantage
    clipped_gain = min(max(ratio, 1 - clip), 1 + clip) * advantage
    loss, derivative = -min(gain, clipped_gain), -gain if gain <= clipped_gain else 0.0
    if is_near_certain and log_ratio < _MIN_LOG_RATIO:
        loss, derivative = loss + _MIN_LOG_RATIO - log_ratio, derivative - 1
    is_clipped = 1.0 if abs(ratio - 1) > clip else 0.0
    return loss, derivative if is_in_range else 0.0, ratio - 1 - log_ratio, is_clipped


@helper
def _add_actor_gradient(
    net: Trainable, inputs: Array, rows: Array, share: float, batch: Batch, settings: FitSettings,
    columns: ActionColumns, sums: Array,
) -> None:  # fmt: skip
    """`share` is one over the minibatch's size. `sums` begins with the actor's metrics."""
    branches, actions, invalid_actions = columns
    log_std, d_log_std = log_std_of(net.parameters, columns), log_std_of(net.gradient, columns)
    outputs = forward_rows(net, inputs, rows)
    log_prob, entropy = log_prob_and_entropy(
        outputs, log_std, branches, actions, invalid_actions, rows
    )
    d_log_prob, d_entropy = np.empty(len(rows)), np.empty(len(rows))
    for i, row in enumerate(rows):
        weight, old_log_prob = share * batch.weight[row], batch.log_prob[row]
        is_near_certain = len(log_std) == 0 and old_log_prob > _NEAR_CERTAIN
        loss, derivative, approx_kl, is_clipped = _policy_loss(
            log_prob[i] - old_log_prob, batch.advantage[row], settings.clip, is_near_certain
        )
        d_log_prob[i], d_entropy[i] = weight * derivative, -weight * settings.entropy
        for k, metric in enumerate((loss, entropy[i], approx_kl, is_clipped)):
            sums[k] += weight * metric
    log_prob_backward(outputs, log_std, branches, actions, rows, d_log_prob, d_entropy, d_log_std)
    backward(net, len(rows))


@kernel
def _fit_actor(
    net: Trainable, inputs: Array, batch: Batch, settings: FitSettings, columns: ActionColumns
) -> tuple[float, ...]:
    sums, total_norm = np.zeros(4), 0.0
    for step in range(count_minibatches(batch)):
        minibatch = minibatch_rows(batch, step)
        for first in range(0, len(minibatch), BLOCK):
            rows, share = minibatch[first : first + BLOCK], 1 / len(minibatch)
            _add_actor_gradient(net, inputs, rows, share, batch, settings, columns, sums)
        adam_steps = settings.adam_steps + step + 1
        total_norm += adam_step(net, adam_steps, settings.learning_rate, settings.max_grad_norm)
        clamp_log_std(net, columns)
    return sums[0], sums[1], sums[2], sums[3], total_norm


@kernel
def _add_gradients(
    actor: Trainable, critic: Trainable, inputs: Array, rows: Array, share: float, batch: Batch,
    settings: FitSettings, columns: ActionColumns, sums: Array,
) -> None:  # fmt: skip
    _add_actor_gradient(actor, inputs, rows, share, batch, settings, columns, sums)
    sums[-1] += add_critic_gradient(critic, inputs, rows, share, batch, settings)


PPO_LOSS = Loss(
    function=ppo_loss,
    metrics=("policy_loss", "entropy", "approx_kl", "clip_fraction", "value_loss"),
    fit_actor=_fit_actor,
    add_gradients=_add_gradients,
)
