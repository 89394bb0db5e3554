"""Translate an ML-Agents trainer file into settings. Both the 2019 and the current format work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from outpace.config import values
from outpace.config.mlagents_behavior import MEMORY, Translation, is_harmless, translate_behavior
from outpace.config.schema import POLICY_KEYS, applies
from outpace_worker.errors import UsageError

_SUMMED = ("steps", "rollout_steps")  # A run counts the steps of all its behaviours together.
_SWITCHED_ON_IF_EMPTY = ("self_play", "curiosity", "rnd")
_ENGINE = ("width", "height", "quality_level", "target_frame_rate", "capture_frame_rate")
_ENV_ARGS = {
    "env_settings.env_args": "args",
    "env_settings.num_areas": "areas",
    "env_settings.timeout_wait": "timeout",
    "engine_settings.time_scale": "time_scale",
}
_SETTINGS = {"env_settings.num_envs": "envs", "torch_settings.device": "device"}
_CURRENT_KEYS = {"behaviors", "default_settings", "env_settings", "environment_parameters"}
_OLD_KEYS = {"trainer", "max_steps", "batch_size", "buffer_size", "hidden_units", "time_horizon"}


def is_trainer_file(data: Mapping[str, Any]) -> bool:
    sections = (x for key, x in data.items() if isinstance(x, Mapping) and key != "env_args")
    return is_current_format(data) or any(_OLD_KEYS & x.keys() for x in sections)


def is_current_format(data: Mapping[str, Any]) -> bool:
    return bool(_CURRENT_KEYS & data.keys())


def has_a_default(data: Mapping[str, Any]) -> bool:
    return bool(data.get("default_settings" if is_current_format(data) else "default"))


def env_of(data: Mapping[str, Any]) -> str | None:
    path = _section(data, "env_settings").get("env_path")
    return f"unity:{path}" if path else None


def translate(
    data: Mapping[str, Any],
    algo: str | None,
    is_unity: bool,
    which_behaviors: Callable[[list[str]], list[str]],
) -> Translation:
    """`algo` overrides the file's. `which_behaviors` gets the names that the file has."""
    if is_current_format(data):
        sections, shared = _section(data, "behaviors"), "default_settings"
        rest = {key: value for key, value in data.items() if key not in ("behaviors", shared)}
    else:
        sections = {key: x for key, x in data.items() if isinstance(x, Mapping) or x is None}
        shared, rest = "default", {key: x for key, x in data.items() if key not in sections}
    names = [str(name) for name in sections if name != shared]
    chosen = [name.partition("?")[0] for name in which_behaviors(names)] if names else [""]
    by_name = {}
    for behavior in chosen:
        if behavior not in names and names and shared not in data:
            raise UsageError(
                f"The trainer file has no settings for the behaviour {behavior!r}, only for "
                f"{', '.join(names)}. Rename one, or add `{shared}:`."
            )
        own = _section({str(name): x for name, x in sections.items()}, behavior)
        inherited = dict(_flat(_section(data, shared)))
        if _section(own, "network_settings").get("memory", True) is None:
            inherited = {key: x for key, x in inherited.items() if not key.startswith(MEMORY)}
        by_name[behavior] = translate_behavior(inherited | dict(_flat(own)), algo)
    trainer, env = _joined(by_name), _translate_env(rest, is_unity)
    return trainer._replace(
        settings=trainer.settings | env.settings, ignored=trainer.ignored + env.ignored
    )


def _joined(by_name: dict[str, Translation]) -> Translation:
    """What the behaviours agree on is the run's. Each keeps the rest as its policy's own."""
    # An on-policy behaviour comes first, since its rollouts suit SAC too.
    every = [each.settings for each in by_name.values()]
    every.sort(key=lambda own: applies("replay_size", own["algo"]))
    ignored = [key for each in by_name.values() for key in each.ignored]
    mapped = [line for each in by_name.values() for line in each.mapped]
    settings: dict[str, Any] = {"algo": every[0]["algo"]}
    own: dict[str, dict[str, Any]] = {name: {} for name in by_name}
    for key in dict.fromkeys(key for each in every for key in each):
        given = [each[key] for each in every if key in each]
        if key in _SUMMED and len(every) > 1:  # One that does not say counts as the others do.
            total = sum(values.checked(key, values.count(), value) for value in given)
            settings[key] = total * len(every) // len(given)
        elif key == "self_play":
            settings[key] = any(given)
        elif key not in POLICY_KEYS or given == given[:1] * len(every):
            settings[key] = given[0]
            ignored += [f"{key} (one behaviour's is used)"] * (given != given[:1] * len(given))
        else:
            for name, each in by_name.items():
                own[name] |= {key: each.settings[key]} if key in each.settings else {}
    if any(own.values()):
        settings["policy_settings"] = own
    if len(every) > 1:
        mapped.append("max_steps and buffer_size: the run has the sum of its behaviours'")
    return Translation(settings, list(dict.fromkeys(ignored)), list(dict.fromkeys(mapped)))


def _translate_env(data: Mapping[str, Any], is_unity: bool) -> Translation:
    settings: dict[str, Any] = {}
    args: dict[str, Any] = {}
    ignored = []
    for key, value in _flat({k: v for k, v in data.items() if k != "environment_parameters"}):
        name = key.removeprefix("engine_settings.")
        if key in _SETTINGS:
            settings[_SETTINGS[key]] = value
        elif key == "env_settings.seed":
            settings |= {} if value == -1 else {"seed": value}
        elif is_unity and key in _ENV_ARGS:
            args[_ENV_ARGS[key]] = value
        elif is_unity and name in _ENGINE:
            args.setdefault("engine", {})[name] = value
        elif is_unity and name == "no_graphics":
            args["graphics"] = not value
        elif key != "env_settings.env_path" and not is_harmless(key.rpartition(".")[2], value):
            ignored.append(key)
    for name, value in _section(data, "environment_parameters").items():
        lessons = value.get("curriculum") if isinstance(value, Mapping) else None
        if not is_unity:
            ignored.append(f"environment_parameters.{name}")
            continue
        if isinstance(lessons, list) and lessons and all(isinstance(x, Mapping) for x in lessons):
            value = lessons[0].get("value")
            if len(lessons) > 1:
                settings.setdefault("curriculum", {})[name] = list(map(_lesson, lessons))
        args.setdefault("parameters", {})[name] = value
    return Translation(settings | ({"env_args": args} if args else {}), ignored, [])


def _lesson(given: Mapping[str, Any]) -> dict[str, Any]:
    """`signal_smoothing` is left out. ML-Agents applies it at every step, so it has no effect."""
    lesson, criteria = {"value": given.get("value")}, _section(given, "completion_criteria")
    if not criteria:
        return lesson
    until = "until_progress" if criteria.get("measure") == "progress" else "until_return"
    return lesson | {
        until: criteria.get("threshold", 0.0),
        "min_episodes": criteria.get("min_lesson_length", 0),
        "reset": criteria.get("require_reset", False),
        **({"policy": criteria["behavior"]} if "behavior" in criteria else {}),
    }


def _flat(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten to dotted keys. Nulls are skipped, because a file that ML-Agents saved has many."""
    for key, value in section.items():
        if isinstance(value, Mapping) and (value or key not in _SWITCHED_ON_IF_EMPTY):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _section(data: Mapping[str, Any], key: str) -> Mapping[Any, Any]:
    section = data.get(key) or {}
    if not isinstance(section, Mapping):
        raise UsageError(f"{key} in the trainer file must hold indented lines of `key: value`.")
    return section
