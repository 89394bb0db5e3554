"""Proximal policy optimisation (arXiv 1707.06347): settings and defaults. See `ppo.py` next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from outpace.config.algorithms import MANY_INPUTS, Algorithm, Times
from outpace_worker.spec import CATEGORY, Spec

_FEW_ACTIONS = 100  # With more, the gradient of a small minibatch is mostly noise.
_ROLLOUT_PIXELS = 2**29  # Large images get shorter rollouts, so that they fit in memory.
_FOR_A_GAME_OF_TURNS = {
    "hidden": (128, 128),
    "minibatch": 256,
    "rollout_steps": 4096,
    "kept_rollouts": 4,
    "opponent_share": 0.25,
    "gamma": 0.9,
    "gae_lambda": 0.4,  # Later errors, by either side, say less about a move than the critic does.
    "entropy": 0.25,  # A policy that seldom errs meets too few positions.
}
_FINAL_ENTROPY_OF_A_GAME = 0.12  # A critic learns of good play only from a policy that plays well.


def _defaults(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    # A Gaussian's entropy has no maximum, so a bonus can push actions past their bounds.
    settings: dict[str, Any] = {"entropy": 0.0 if spec.continuous_size else 0.01}
    if spec.images:
        settings |= {"hidden": (128,) if spec.vectors else (), "learning_rate": 1e-3}
        if user_settings.get("encoder") is not None or user_settings.get("cnn") == "nature":
            settings["learning_rate"] = 2.5e-4  # It may have no layer norm.
        pixels = sum(math.prod(field.stored_shape) for field in spec.images)
        settings["rollout_steps"] = min(1024, 64 * max(2, _ROLLOUT_PIXELS // (64 * pixels)))
        return settings | {"minibatch": 64, "epochs": 4, "memory_size": 128}
    settings |= {"hidden": (64, 64), "learning_rate": 1e-3, "gamma": 0.995}
    settings |= {"rollout_steps": 2048, "minibatch": 256, "epochs": 8}
    if user_settings.get("recurrent"):  # A gradient step through a GRU is far more expensive.
        settings["epochs"] = 4
    elif user_settings.get("encoder") is None:
        # Many small gradient steps learn fastest, and only compiled code makes them cheap.
        if 0 < spec.continuous_size <= _FEW_ACTIONS:
            settings |= _for_continuous_actions(spec, user_settings)
        elif spec.action_size <= _FEW_ACTIONS:
            settings |= {"minibatch": 64, "epochs": 4}
            # States that share no feature learn nothing from each other, so each must be explored.
            if [(field.kind, field.shape) for field in spec.observations] == [(CATEGORY, ())]:
                settings["entropy"] = 0.04
            if spec.is_turn_based and spec.has_two_sides:
                settings |= _FOR_A_GAME_OF_TURNS
                if "entropy" not in user_settings:
                    settings["final_entropy"] = _FINAL_ENTROPY_OF_A_GAME
            elif len(spec.policy_names) > 1:  # Other policies' actions make returns noisy.
                settings |= {"epochs": 10, "kept_rollouts": 4, "gae_lambda": 0.7, "entropy": 0.03}
    return settings


def _for_continuous_actions(spec: Spec, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"learning_rate": 5e-4, "minibatch": 64, "epochs": 10}
    # Discrete choices learn worse from earlier rollouts, and sooner from frequent updates.
    settings["kept_rollouts"] = 1 if spec.branches else 4
    if user_settings.get("kept_rollouts", settings["kept_rollouts"]) > 1:
        settings["first_rollout_steps"] = 1024  # A short rollout that is used again is overfitted.
    if "learning_rate" not in user_settings:
        settings["target_kl"] = 0.02
    # With little noise, a policy settles for its first trick, such as standing still. But the noise
    # of many actions adds up: a body then falls over, and learns to move while upside down.
    settings["initial_std"] = min(max(round(2.1 / spec.continuous_size, 2), 0.3), 0.9)
    settings["entropy"] = min(round(0.02 / spec.continuous_size, 4), 0.01)
    if spec.vector_size > MANY_INPUTS:
        settings["input_decay"] = 0.2
    return settings


ALGORITHM = Algorithm(
    title="PPO",
    head="outpace.nn.heads:ActorCriticHead",
    learning="outpace.algorithms.ppo.ppo:update",
    settings=(
        *("gae_lambda", "clip", "entropy", "value_weight", "max_grad_norm", "max_policy_lag"),
        *("target_kl", "initial_std", "kept_rollouts", "input_decay"),
        *("final_entropy", "final_clip"),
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
    compiled_backend="outpace.algorithms.on_policy_parallel:compiled_backend",
)
