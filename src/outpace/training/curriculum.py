"""Move each of the env's parameters to its next lesson when the current one is passed."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import Any

from outpace.config.curriculum import Call, set_lessons
from outpace.config.schema import Config
from outpace.evaluation.saved import require_policy
from outpace.run.progress import WINDOW, Progress
from outpace_worker.errors import UsageError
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
        window = WINDOW
        for name, lessons in self._lessons.items():
            progress.lessons.setdefault(name, 0)
            for lesson in lessons:
                window = max(window, lesson.get("min_episodes", 0))
                if "policy" in lesson:
                    require_policy(spec, lesson["policy"], f" in the curriculum of {name}")
        progress.lesson_window = window
        for name, _ in spec.policies:
            progress.policies.setdefault(name, Progress()).lesson_window = window

    def begin(self, call: Call) -> None:
        try:
            set_lessons(self._lessons, self._progress.lessons, call)
        except UsageError as error:
            if "has no method" not in str(error):
                raise
            raise UsageError(
                "A curriculum calls the env's set_parameter(name, value). Give the env that method."
            ) from None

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
            self._announce(progress.add_decision("lesson", message))
        for each in (progress, *progress.policies.values()) if passed else ():
            each.lesson_returns = []

    def _is_passed(self, lesson: dict[str, Any], share_done: float) -> bool:
        progress = self._progress.policies.get(lesson.get("policy", ""), self._progress)
        wanted = lesson["min_episodes"]
        if len(progress.lesson_returns) < wanted:
            return False
        if "until_progress" in lesson:
            return bool(share_done > lesson["until_progress"])
        return bool(fmean(progress.lesson_returns[-wanted:]) > lesson["until_return"])
