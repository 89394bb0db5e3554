"""Which algorithms there are, and which actions each can serve."""

from __future__ import annotations

import math

from outpace_worker.envs.actions import UNBOUNDED
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

NAMES = {"ppo": "PPO", "impala": "IMPALA", "sac": "SAC", "rainbow": "Rainbow"}
ON_POLICY, OFF_POLICY = ("ppo", "impala"), ("sac", "rainbow")
_MOST_COMBINATIONS = 256


def objection(algo: str, spec: Spec) -> str | None:
    """Why it cannot serve these actions, if it cannot."""
    if algo == "sac" and spec.branches:
        return "SAC needs actions that are all continuous, and this env has choices"
    if algo == "sac" and any(abs(x) >= UNBOUNDED for f in spec.actions for x in f.low + f.high):
        return "SAC needs actions with both bounds, and this env leaves one open"
    if algo == "rainbow" and spec.continuous_size:
        return "Rainbow needs actions that are all choices, and this env has continuous ones"
    if algo == "rainbow" and math.prod(spec.branches) > max(_MOST_COMBINATIONS, *spec.branches):
        return (
            "Rainbow learns a value for each combination of choices, and this env has more than "
            f"{_MOST_COMBINATIONS}"
        )
    return None


def off_policy_for(spec: Spec) -> str | None:
    return next((algo for algo in OFF_POLICY if not objection(algo, spec)), None)


def require_served(algo: str, spec: Spec) -> None:
    if problem := objection(algo, spec):
        others = [name for name in (off_policy_for(spec), *ON_POLICY) if name]
        raise UsageError(f"{problem}. Use --algo {', '.join(others[:-1])} or {others[-1]}.")
