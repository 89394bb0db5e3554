"""Rainbow (arXiv 1710.02298): settings and defaults. See `head.py` and `rainbow.py` next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from outpace.config.algorithms import Algorithm, Times, default_image_shift
from outpace_worker.spec import Spec

_MAX_COMBINATIONS = 256


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    if spec.images:
        settings = {"hidden": (256,), "learning_rate": 5e-4, "rollout_steps": 64, "minibatch": 64}
        return settings | {"image_shift": default_image_shift(spec)}
    return {"hidden": (128, 128), "learning_rate": 3e-3, "rollout_steps": 64, "minibatch": 128}


def _update_ratios(spec: Spec) -> tuple[float, float]:
    return (1 / 8, 1.0) if spec.images else (1 / 8, 2.0)


def _check_actions(spec: Spec) -> str | None:
    if spec.continuous_size:
        return "Rainbow needs actions that are all discrete, and this env has continuous ones"
    if math.prod(spec.branches) > max(_MAX_COMBINATIONS, *spec.branches):
        return (
            "Rainbow learns a value for each combination of choices, and this env has more than "
            f"{_MAX_COMBINATIONS}"
        )
    return None


ALGORITHM = Algorithm(
    title="Rainbow",
    head="outpace.algorithms.rainbow.head:DistributionalQHead",
    learning="outpace.algorithms.rainbow.rainbow:Rainbow",
    settings=(
        *("minibatch", "update_ratio", "replay_size", "learning_starts", "n_step", "target_rate"),
        "image_shift",
    ),
    defaults=_defaults,
    min_steps_per_env=2,
    update_ratios=_update_ratios,
    check_actions=_check_actions,
    search_space={
        "minibatch": Times(1 / 4, 1 / 2, 2),
        "n_step": (1, 3, 5),
        "target_rate": (0.005, 0.02, 0.08, 0.2),
    },
)
