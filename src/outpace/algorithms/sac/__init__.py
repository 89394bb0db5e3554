"""Soft actor-critic (arXiv 1812.05905): settings and defaults. See `head.py` and `sac.py` next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outpace.config.algorithms import MANY_INPUTS, Algorithm, Times, default_image_shift
from outpace_worker.envs.actions import has_unbounded_action
from outpace_worker.spec import Spec

METRICS = "policy_loss", "value_loss", "entropy", "temperature"
LARGEST_VALUE = 10.0  # Large enough that an action's small effect is not lost in Adam's noise.
INITIAL_TEMPERATURE = 0.01
TARGET_ENTROPY = -1.0  # For each continuous action.
# For discrete choices it is fixed. A target entropy would force mistakes where every step matters.
CHOICE_TEMPERATURE = 0.005
# The lower critic's weight in a target. At 1, ending an episode looks safer than it is.
PESSIMISM = 0.75
ACTOR_STRIDE = 2  # The actor learns from one sample in so many. The critics need the time more.
IMITATION_COST = 25.0  # Of leaving the expert's action. It outweighs any error of the critics.
_FEW_ACTIONS = 4


def draw_noise(spec: Spec, rows: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """By draw, row and column: normal for each continuous action, then Gumbel for each choice.

    The draws are for the next action, the actor's action, and the choice that it is compared with.
    The next choice gets no noise, so that the critics learn the value of the greedy policy.
    """
    continuous, choices = spec.continuous_size, sum(spec.branches)
    noise = np.zeros((3, rows, continuous + choices), np.float32)
    noise[:2, :, :continuous] = rng.standard_normal((2, rows, continuous), np.float32)
    noise[1:, :, continuous:] = rng.gumbel(size=(2, rows, choices))
    return noise


def least_odds(spec: Spec) -> float:
    """Of the worse of two choices, while steps are scarce. Early values are too often wrong."""
    return 0.1 / max(1, sum(spec.branches) - len(spec.branches))


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"rollout_steps": 64, "memory_steps": 16}
    if spec.images:
        settings["image_shift"] = default_image_shift(spec)
        return settings | {"hidden": (256, 256), "learning_rate": 5e-4, "minibatch": 64}
    settings |= {"hidden": (128, 128), "gamma": 0.995}
    # Among many actions, a quick actor finds its critics' passing errors. With few, it explores.
    if has_many_actions := spec.continuous_size > _FEW_ACTIONS:
        settings["actor_update_ratio"] = 0.5
    if (width := max(user_settings.get("hidden", ()), default=0)) > 128:
        settings |= {"learning_rate": 1e-3, "minibatch": 256}
        if has_many_actions:
            settings |= {"minibatch": 128 if width <= 256 else 256, "target_rate": 0.01}
    else:  # A small network is for when there is time for few gradient steps, so each is large.
        settings |= {"learning_rate": 3e-3, "minibatch": 128, "target_rate": 0.08}
    mlp_reads_it = not user_settings.get("recurrent") and user_settings.get("encoder") is None
    if mlp_reads_it and spec.vector_size > MANY_INPUTS:
        settings["input_decay"] = 3.0
    return settings


def _update_ratios(spec: Spec) -> tuple[float, float]:
    # With more, the critics overfit, and their errors hide the small differences between choices.
    return (1 / 8, 4.0) if spec.continuous_size and not spec.images else (1 / 8, 1.0)


def _check_actions(spec: Spec) -> str | None:
    if has_unbounded_action(spec):
        return "SAC needs actions with both bounds, and this env has an unbounded one"
    return None


ALGORITHM = Algorithm(
    title="SAC",
    head="outpace.algorithms.sac.head:SquashedGaussianHead",
    learning="outpace.algorithms.sac.sac:SAC",
    compiled_backend="outpace.algorithms.sac.compiled:CompiledSAC",
    settings=(
        *("minibatch", "update_ratio", "replay_size", "learning_starts", "n_step", "target_rate"),
        *("hindsight", "recurrent", "memory_size", "memory_steps", "input_decay"),
        *("image_shift", "actor_update_ratio"),
    ),
    defaults=_defaults,
    min_steps_per_env=2,  # The replay joins rollouts again, so short ones lose nothing.
    update_ratios=_update_ratios,
    larger_networks=((256, 256), (512, 512)),
    check_actions=_check_actions,
    search_space={
        "minibatch": Times(1 / 4, 1 / 2, 2),
        "n_step": (1, 3, 5),
        "target_rate": (0.005, 0.02, 0.08, 0.2),
    },
)
