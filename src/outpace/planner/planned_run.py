"""The planner's result: a plan, the full settings, and a host that has the envs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any

from outpace.collect.host import Host
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.nn.policy import NetworkSpec
from outpace.planner.predict import Prediction
from outpace.run.progress import Progress

ROLLOUT_SIZES = ("rollout_steps", "first_rollout_steps")  # They follow from the number of envs.


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    host: Host
    network: NetworkSpec
    plan: Plan
    config: Config
    reasons: list[str]
    allows_another_instance: bool  # Beside the plan's own, for evaluation.
    planned_keys: tuple[str, ...] = ()  # Settings that the next session chooses again.
    prediction: Prediction | None = None
    measured_since: float | None = None  # When the planner first stepped the env.
    on_metrics: Callable[[dict[str, Any], Progress], None] | None = None

    def record(self) -> dict[str, Any]:
        """For the summary, and for the next session."""
        prediction, since = self.prediction, self.measured_since
        return asdict(self.plan) | {
            **{key: getattr(self.config, key) for key in ROLLOUT_SIZES},
            "predicted_steps_per_second": prediction.rate if prediction else None,
            "ceiling_steps_per_second": prediction.ceiling if prediction else None,
            "measuring_seconds": perf_counter() - since if since else 0.0,
            "reasons": self.reasons,
            "planned": list(self.planned_keys),
        }
