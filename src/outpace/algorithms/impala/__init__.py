"""IMPALA (arXiv 1802.01561): settings and defaults. See `impala.py` next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outpace.config.algorithms import Algorithm, Times
from outpace_worker.spec import Spec


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"rollout_steps": 128, "epochs": 1, "max_policy_lag": 32}
    settings["entropy"] = 0.0 if spec.continuous_size else 0.01
    if spec.images:
        hidden = (128,) if spec.vectors else ()
        return settings | {"hidden": hidden, "learning_rate": 5e-4, "memory_size": 128}
    return settings | {"hidden": (64, 64), "learning_rate": 2e-3}


ALGORITHM = Algorithm(
    title="IMPALA",
    head="outpace.nn.heads:ActorCriticHead",
    learning="outpace.algorithms.impala.impala:update",
    settings=(
        *("gae_lambda", "entropy", "final_entropy", "value_weight", "max_grad_norm"),
        *("max_policy_lag", "epochs", "recurrent", "memory_size", "initial_std"),
    ),
    defaults=_defaults,
    min_steps_per_env=16,  # With fewer, a V-trace target would be mostly the bootstrap value.
    search_space={
        "gae_lambda": (0.7, 0.8, 0.9, 0.95, 0.98),
        "entropy": (0.0, 0.001, 0.003, 0.01, 0.03),
        "rollout_steps": Times(1 / 2, 2, 4, 8),
        "epochs": (1, 2, 4),
    },
    compiled_backend="outpace.algorithms.on_policy_parallel:compiled_backend",
)
