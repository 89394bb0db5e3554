"""Move the env's parameters from lesson to lesson, as the policy earns it."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import Any

from outpace.config.curriculum import Call, set_lessons
from outpace.config.schema import Config
from outpace.run.progress import Progress
from outpace_worker.errors import UsageError, suggest
from outpace_worker.spec import Spec


class Curriculum:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        progress: Progress,
        announce: Callable[[dict[str, object]], None],
    ) -> None:
        self._lessons = config.curriculum or {}
        self._progress, self._announce = progress, announce
        self.needs_reset = False  # The caller clears it.
        for name, lessons in self._lessons.items():
            progress.lessons.setdefault(name, 0)
            for policy in (lesson.get("policy") for lesson in lessons if spec.policies):
                if policy is not None and policy not in spec.policy_names:
                    raise UsageError(
                        f"The curriculum of {name} names the policy {policy!r}."
                        f"{suggest(policy, spec.policy_names)} "
                        f"The run has {', '.join(spec.policy_names)}."
                    )

    def begin(self, call: Call) -> None:
        set_lessons(self._lessons, self._progress.lessons, call)

    def advance(self, share_done: float, call: Call) -> None:
        progress = self._progress
        passed = [
            name
            for name, lessons in self._lessons.items()
            if progress.lessons[name] < len(lessons) - 1
            and self._is_passed(lessons[progress.lessons[name]], share_done)
        ]
        for name in passed:
            lessons = self._lessons[name]
            self.needs_reset |= lessons[progress.lessons[name]].get("reset", False)
            index = progress.lessons[name] = progress.lessons[name] + 1
            set_lessons({name: lessons}, progress.lessons, call)
            message = f"{name} is now {lessons[index]['value']}, in lesson {index}."
            decision = {"kind": "lesson", "steps": progress.steps, "message": message}
            progress.learning.decisions.append(decision)
            self._announce(decision)
        for each in (progress, *progress.policies.values()) if passed else ():
            each.lesson_began_at = each.episodes

    def _is_passed(self, lesson: dict[str, Any], share_done: float) -> bool:
        progress = self._progress.policies.get(lesson.get("policy", ""), self._progress)
        wanted = lesson["min_episodes"]
        if progress.episodes - progress.lesson_began_at < wanted:
            return False
        if "until_progress" in lesson:
            return bool(share_done > lesson["until_progress"])
        return bool(fmean(progress.returns[-wanted:]) > lesson["until_return"])
