"""The registry of algorithms, and what an algorithm declares about itself."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

# For each value of --algo, the module that defines its `ALGORITHM`.
REGISTRY = {
    "ppo": "outpace.algorithms.ppo",
    "impala": "outpace.algorithms.impala",
    "sac": "outpace.algorithms.sac",
    "rainbow": "outpace.algorithms.rainbow",
}
CURIOSITY = 0.5  # The weight of the novelty bonus, once it is switched on.
MANY_INPUTS = 64  # With more, a network fits the noise of the inputs that do not matter.
SMALL_IMAGE = 48  # An image with a shorter side may be a grid, with one pixel for each cell.
AUTO = "auto"
AUTO_CHOICES = ("ppo", "sac")  # For cheap env steps, and for expensive ones.


class Times:
    """Values to search, as multiples of the setting's default."""

    def __init__(self, *factors: float) -> None:
        self.factors = factors


def _accepts_any_actions(spec: Spec) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """All that the rest of Outpace knows about an algorithm.

    `head` and `learning` are names in the form "module:Name", and are imported on first use. So
    listing the settings imports neither Numba nor PyTorch, and PPO can run without PyTorch.
    """

    title: str
    # A `Head` class (nn/heads.py): the networks' shapes, and how their outputs become actions.
    head: str
    # On-policy, an `UpdateFunction` (algorithms/on_policy.py).
    # Off-policy, a `Model` class (algorithms/off_policy_torch.py).
    learning: str
    # Which of the settings that the schema marks `algo_specific` this algorithm uses.
    settings: tuple[str, ...]
    # The defaults, from the env's spaces and the settings that the user gave. They must include
    # `hidden`, `learning_rate`, `rollout_steps`, and `minibatch` if the algorithm uses it.
    defaults: Callable[[Spec, Mapping[str, Any]], dict[str, Any]]
    # The fewest steps of each env instance in a rollout.
    min_steps_per_env: int
    # The least and the most gradient steps per env step. Only an off-policy algorithm has these.
    update_ratios: Callable[[Spec], tuple[float, float]] | None = None
    # Larger values of `hidden`, smallest first, for when env steps leave the learner time.
    larger_networks: tuple[tuple[int, ...], ...] = ()
    # Returns the reason why the algorithm cannot handle an env's actions, or None if it can.
    check_actions: Callable[[Spec], str | None] = _accepts_any_actions
    # What `outpace tune` searches, besides `learning_rate`, `gamma` and `hidden`.
    search_space: Mapping[str, tuple[float, ...] | Times] = field(default_factory=dict)
    # If its loss has Numba kernels, the back end with which it learns without PyTorch.
    # It is built from (network, config, cores).
    compiled_backend: str | None = None

    @property
    def is_off_policy(self) -> bool:
        return self.update_ratios is not None

    @property
    def splits_rollouts(self) -> bool:
        """Whether an update divides the rollout into minibatches."""
        return not self.is_off_policy and "minibatch" in self.settings


def default_image_shift(spec: Spec) -> int:
    """In a small image or a grid, a shift would move things by too much of their size."""
    return 4 if all(min(field.stored_shape[:2]) >= SMALL_IMAGE for field in spec.images) else 0


def get(name: str) -> Algorithm:
    if name not in REGISTRY:
        raise UsageError(f"There is no algo {name!r}. Use --algo {one_of_these([*REGISTRY])}.")
    algorithm: Algorithm = importlib.import_module(REGISTRY[name]).ALGORITHM
    return algorithm


def using(setting: str) -> list[str]:
    """The names of the algorithms that use an algorithm-specific setting."""
    return [name for name in REGISTRY if setting in get(name).settings]


def accepting(spec: Spec) -> list[str]:
    """The names of the algorithms that can handle an env's actions, off-policy ones first."""
    names = [name for name in REGISTRY if not get(name).check_actions(spec)]
    return sorted(names, key=lambda name: not get(name).is_off_policy)


def require_accepted_actions(algorithm: Algorithm, spec: Spec) -> None:
    if problem := algorithm.check_actions(spec):
        raise UsageError(f"{problem}. Use --algo {one_of_these(accepting(spec))}.")


def one_of_these(names: list[str]) -> str:
    """The names in the form "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
