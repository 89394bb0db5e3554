"""The `curriculum` setting: a list of lessons for each of the env's parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from outpace.config import values
from outpace_worker.errors import UsageError, suggest

Call = Callable[..., object]  # Calls a method on every env instance.

_EPISODES = 100
_PARSERS: dict[str, values.Parse] = {
    "value": lambda value: value,
    "until_return": values.number(),
    "until_progress": values.number(0, 1),
    "min_episodes": values.count(0),
    "policy": str,
    "reset": values.flag,
}


def curriculum(value: Any) -> dict[str, list[dict[str, Any]]]:
    is_valid = isinstance(value, Mapping) and all(
        lessons and isinstance(lessons, list) and all(isinstance(x, Mapping) for x in lessons)
        for lessons in value.values()
    )
    if not is_valid:
        raise values.InvalidValue(
            "a list of lessons for each parameter, such as "
            "{height: [{value: 1, until_return: 0.8}, {value: 4}]}"
        )
    return {
        str(name): [
            _lesson(lesson, f"lesson {index} of {name}", is_last=index == len(lessons) - 1)
            for index, lesson in enumerate(lessons)
        ]
        for name, lessons in value.items()
    }


def set_lessons(curriculum: dict[str, Any], reached: dict[str, int], call: Call) -> None:
    for name, lessons in curriculum.items():
        call("set_parameter", name, lessons[min(reached.get(name, 0), len(lessons) - 1)]["value"])


def _lesson(given: Mapping[str, Any], where: str, is_last: bool) -> dict[str, Any]:
    for key in given.keys() - _PARSERS.keys():
        raise UsageError(
            f"In the curriculum, {where} has the key {key!r}.{suggest(str(key), _PARSERS)} "
            f"A lesson takes {', '.join(_PARSERS)}."
        )
    lesson = {
        key: values.checked(f"{key} in {where}", _PARSERS[key], x) for key, x in given.items()
    }
    if "value" not in lesson:
        raise UsageError(f"In the curriculum, {where} has no value. Give it one.")
    if is_last:
        return lesson
    if ("until_return" in lesson) == ("until_progress" in lesson):
        raise UsageError(f"In the curriculum, give {where} either until_return or until_progress.")
    if "until_progress" in lesson:
        return {"min_episodes": 0} | lesson
    return lesson | {"min_episodes": max(1, lesson.get("min_episodes", _EPISODES))}
