"""REINFORCE with a value baseline: the smallest on-policy algorithm, for docs/extending.md."""

import numpy as np

from outpace.algorithms.on_policy import standardized
from outpace.algorithms.on_policy_backend import Batch, Loss
from outpace.config.algorithms import Algorithm
from outpace.data.returns import advantages

ALGORITHM = Algorithm(
    title="REINFORCE",
    head="outpace.nn.heads:ActorCriticHead",
    learning=f"{__name__}:update",
    settings=("max_grad_norm",),
    defaults=lambda spec, given: {"hidden": (32,), "learning_rate": 0.01, "rollout_steps": 64},
    min_steps_per_env=8,
)


def loss(step, config):
    policy_loss = -step.log_prob * step.advantage
    value_loss = (step.value - step.target).square()
    return policy_loss + value_loss, [policy_loss, value_loss]


def update(backend, experience, config, learning_rate, rng):
    rollout, rows, normalizer = experience.rollout, experience.rows, experience.normalizer
    values = normalizer.unscale_values(backend.load_rollout(rollout, experience.acting_normalizer))
    advantage = advantages(rollout.table, values, config.gamma, 1.0, experience.critic_reward_clip)
    normalizer = normalizer.with_returns(values + advantage, rows)
    batch = Batch(
        order=rows[None],
        edges=np.array([0, len(rows)]),
        log_prob=rollout["log_prob"],
        advantage=standardized(advantage, experience, normalizer)[0],
        target=normalizer.scale_returns(values + advantage),
        weight=rollout["weight"],
    )
    return backend.fit(batch, Loss(loss, ("policy_loss", "value_loss")), learning_rate), normalizer
