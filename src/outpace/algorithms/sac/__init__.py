"""Soft actor-critic (arXiv 1812.05905): settings and defaults. See `head.py` and `sac.py` next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from outpace.config.algorithms import Algorithm, Times
from outpace_worker.envs.actions import UNBOUNDED
from outpace_worker.spec import Spec

METRICS = "policy_loss", "value_loss", "entropy", "temperature"
LARGEST_VALUE = 10.0  # Large enough that an action's small effect is not lost in Adam's noise.
INITIAL_TEMPERATURE = 0.01
TARGET_ENTROPY = -1.0  # Per action dimension.


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    if spec.images:
        return {"hidden": (256, 256), "learning_rate": 5e-4, "rollout_steps": 64, "minibatch": 64}
    # A few large gradient steps learn as much as many small ones, in less time.
    large_steps = {"minibatch": 512, "target_rate": 0.08}
    return {"hidden": (128, 128), "learning_rate": 3e-3, "rollout_steps": 64, **large_steps}


def _update_ratios(spec: Spec) -> tuple[float, float]:
    return (1 / 8, 1.0) if spec.images else (1 / 16, 1.0)


def _check_actions(spec: Spec) -> str | None:
    if spec.branches:
        return "SAC needs actions that are all continuous, and this env has discrete ones"
    if any(abs(bound) >= UNBOUNDED for field in spec.actions for bound in field.low + field.high):
        return "SAC needs actions with both bounds, and this env has an unbounded one"
    return None


ALGORITHM = Algorithm(
    title="SAC",
    head="outpace.algorithms.sac.head:SquashedGaussianHead",
    learning="outpace.algorithms.sac.sac:SAC",
    compiled_backend="outpace.algorithms.sac.compiled:CompiledSAC",
    settings=(
        *("minibatch", "update_ratio", "replay_size", "learning_starts", "n_step", "target_rate"),
        "hindsight",
    ),
    defaults=_defaults,
    min_steps_per_env=2,  # The replay joins rollouts again, so short ones lose nothing.
    update_ratios=_update_ratios,
    check_actions=_check_actions,
    search_space={
        "minibatch": Times(1 / 4, 1 / 2, 2),
        "n_step": (1, 3, 5),
        "target_rate": (0.005, 0.02, 0.08, 0.2),
    },
)
