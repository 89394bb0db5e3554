"""Proximal policy optimisation (arXiv 1707.06347): settings and defaults. See `ppo.py` next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outpace.config.algorithms import Algorithm, Times
from outpace_worker.spec import Spec

_FEW_ACTIONS = 100  # With more, the gradient of a small minibatch is mostly noise.
# The noise of many actions adds up. A body then falls over, and learns to move while upside down.
_MANY_JOINTS = 3


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    # A Gaussian's entropy has no maximum, so a bonus would only push actions past their bounds.
    settings: dict[str, Any] = {"entropy": 0.0 if spec.continuous_size else 0.01}
    if spec.images:
        settings |= {"hidden": (128,) if spec.vectors else (), "learning_rate": 2.5e-4}
        return settings | {"rollout_steps": 1024, "minibatch": 64, "epochs": 4, "memory_size": 128}
    settings |= {"hidden": (64, 64), "learning_rate": 1e-3}
    settings |= {"rollout_steps": 2048, "minibatch": 256, "epochs": 8}
    if user_settings.get("recurrent"):  # A gradient step through a GRU is far more expensive.
        settings["epochs"] = 4
    elif user_settings.get("encoder") is None:
        # Many small gradient steps learn fastest, and only compiled code makes them cheap.
        if 0 < spec.continuous_size <= _FEW_ACTIONS:
            settings |= {"learning_rate": 5e-4, "minibatch": 64, "epochs": 10}
            if "learning_rate" not in user_settings:
                settings["target_kl"] = 0.03
            if spec.continuous_size >= _MANY_JOINTS:
                settings["initial_std"] = 0.3
        elif spec.action_size <= _FEW_ACTIONS:
            settings |= {"minibatch": 64, "epochs": 4}
    return settings


ALGORITHM = Algorithm(
    title="PPO",
    head="outpace.nn.heads:ActorCriticHead",
    learning="outpace.algorithms.ppo.ppo:update",
    settings=(
        *("gae_lambda", "clip", "entropy", "value_weight", "max_grad_norm", "max_policy_lag"),
        *("target_kl", "initial_std"),
        *("first_rollout_steps", "minibatch", "epochs", "recurrent", "memory_size", "memory_steps"),
    ),
    defaults=_defaults,
    min_steps_per_env=16,  # With fewer, an advantage would be mostly the bootstrap value.
    search_space={
        "gae_lambda": (0.7, 0.8, 0.9, 0.95, 0.98),
        "entropy": (0.0, 0.001, 0.003, 0.01, 0.03),
        "rollout_steps": Times(1 / 8, 1 / 4, 1 / 2, 2),
        "minibatch": Times(1 / 4, 1 / 2, 2, 4),
        "epochs": Times(1 / 4, 1 / 2, 3 / 4, 3 / 2, 2),
        "clip": (0.1, 0.2, 0.3, 0.4),
    },
    has_compiled_loss=True,
)
