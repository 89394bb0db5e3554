"""Follow the learning of each of a run's policies, and keep each one's own `Progress`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from outpace.algorithms.base import Learner
from outpace.config.schema import Config
from outpace.data.episode import Episode
from outpace.data.policy_rows import rows_of_policy
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.run.learning_record import CONVERGED, IMPROVING, STALLED, TOO_EARLY
from outpace.run.metrics import policy_column
from outpace.run.progress import Progress
from outpace.stalls.monitor import LearningMonitor
from outpace_worker.envs.policies import columns_by_policy

_URGENCY = [STALLED, IMPROVING, TOO_EARLY, CONVERGED]  # The run has the first that any policy has.


class SeveralMonitors:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        learners: dict[str, Learner],
        untrained: Snapshot,
        announce: Callable[[dict[str, object]], None],
    ) -> None:
        self._progress, self._untrained, self._announce = progress, untrained, announce
        self._columns = columns_by_policy(untrained.normalizer.spec)
        self._monitors = {
            name: LearningMonitor(
                config.for_policy(name), progress.policies.setdefault(name, Progress()), learner,
                untrained.policies[name], partial(self._decide, name),
            )
            for name, learner in learners.items()
        }  # fmt: skip
        self._due: list[str] = []

    def observe(self, rollout: Rollout, episodes: list[Episode], steps: int) -> bool:
        self._due = []
        for columns in self._columns:
            own, progress = (
                rows_of_policy(rollout, columns, 0),
                self._progress.policies[columns.name],
            )
            ended = [e for e in episodes if columns.slots[e.trajectory % len(columns.slots)]]
            progress.add_episodes(ended)
            progress.has_met_masks |= bool(own.invalid_actions.any())
            if own_steps := len(own.steps()):
                progress.steps += own_steps
                if self._monitors[columns.name].observe(own, ended, progress.steps):
                    self._due.append(columns.name)
        return bool(self._due)

    def check(self, metrics: Mapping[str, float], share_done: float) -> bool:
        has_changed = False
        for name in self._due:
            entropy = metrics.get(policy_column(name, "entropy"))
            own = {} if entropy is None else {"entropy": entropy}
            has_changed |= self._monitors[name].check(own, share_done)
        self._summarise()
        return has_changed

    def may_need_reset(self, rollout: Rollout, episodes: list[Episode]) -> bool:
        return False  # As in any multi-agent env.

    def decides_to_reset(self) -> bool:
        return False

    def untrained_policy(self) -> Snapshot:
        policies = {name: monitor.untrained_policy() for name, monitor in self._monitors.items()}
        return replace(self._untrained, policies=policies)

    def finish(self, random_returns: list[float] | None) -> None:
        for monitor in self._monitors.values():
            monitor.finish(None)
        self._summarise()

    def _summarise(self) -> None:
        records = {name: own.learning for name, own in self._progress.policies.items()}
        whole = self._progress.learning
        whole.state = min((record.state for record in records.values()), key=_URGENCY.index)
        whole.findings = [
            finding | {"evidence": f"{name}: {finding['evidence']}"}
            for name, record in records.items()
            for finding in record.findings
        ]

    def _decide(self, name: str, decision: dict[str, Any]) -> None:
        decision = decision | {"steps": self._progress.steps, "policy": name}
        decision["message"] = f"{name}: {decision['message']}"
        self._progress.learning.decisions.append(decision)
        self._announce(decision)
