"""The search space: which settings are searched, and over which values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outpace.config import schema
from outpace.config.algorithms import Times
from outpace.config.schema import Config, Settings
from outpace_worker.errors import UsageError

# These settings define the task, or how a trial is scored.
_NOT_SEARCHED = ("env", "env_args", "algo", "steps", "time", "until_return", "seed", "ray")
_RATE_FACTOR = 10
_LOG_SCALE_RATIO = 8  # A range whose ends differ by this factor is searched on a log scale.


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def is_log_scale(self) -> bool:
        return 0 < _LOG_SCALE_RATIO * self.low <= self.high

    def position_of(self, value: Any) -> float:
        return min(max(self.low if value is None else value, self.low), self.high)

    def value_at(self, position: float) -> float:
        return int(position) if self.is_integer else self.position_of(float(f"{position:.3g}"))

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class Choices:
    """An ordered list of values. The search picks an index, and treats neighbours as similar."""

    values: tuple[Any, ...]

    @property
    def is_fixed(self) -> bool:
        return len(self.values) == 1

    def position_of(self, value: Any) -> int:
        def distance(position: int) -> float:
            choice = self.values[position]
            if isinstance(choice, int | float) and isinstance(value, int | float):
                return abs(choice - value)
            return float(choice != value)

        return min(range(len(self.values)), key=distance)

    def value_at(self, position: float) -> Any:
        return self.values[int(position)]

    def __str__(self) -> str:
        return f"[{', '.join(map(shown, self.values))}]"


Dimension = Range | Choices


class Space:
    def __init__(
        self,
        user_settings: Mapping[str, Any],
        first: Config,
        default: Config,
        own: dict[str, Dimension],
        is_only_own: bool,
        has_images: bool = False,
    ) -> None:
        """`first` is the config from the given settings, and `default` from the defaults."""
        self._given, self._first, self._default, self._own = user_settings, first, default, own
        self.dimensions = ({} if is_only_own else _built_in_dimensions(default, first)) | own
        # The planner would otherwise enlarge the network in some trials and not in others.
        self._network: dict[str, Any] = {"cnn": default.cnn} if has_images else {}
        if default.algorithm.larger_networks:
            self._network["hidden"] = default.hidden

    def first(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The first trial's position in the space, and its settings."""
        settings = {key: self._given[key] for key in self.dimensions if key in self._given}
        fixed = {
            k: d.values[0] for k, d in self._own.items() if isinstance(d, Choices) and d.is_fixed
        }
        return self._position_of(self._first), settings | fixed

    def defaults(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The same for the defaults, moved to the nearest point of the user's own dimensions."""
        position = self._position_of(self._default)
        return position, self.settings_at({key: position[key] for key in self._own})

    def settings_at(self, position: Mapping[str, float]) -> dict[str, Any]:
        settings = {key: self.dimensions[key].value_at(at) for key, at in position.items()}
        if (
            self._first.algorithm.splits_rollouts
            and {"rollout_steps", "minibatch"} & settings.keys()
        ):
            rollout = settings.get("rollout_steps", self._first.rollout_steps)
            minibatch = settings.get("minibatch", self._first.minibatch)
            if minibatch > rollout:
                minibatch = settings["minibatch"] = rollout
            grows = schema.applies("first_rollout_steps", self._first.algo)
            # Rollouts that were given a size would otherwise no longer start small.
            if grows and "rollout_steps" in settings and "first_rollout_steps" not in self._given:
                least = max(minibatch, self._default.first_rollout_steps)
                settings.setdefault("first_rollout_steps", min(rollout, least))
        return settings

    def all_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's settings, with everything else that the user gave."""
        kept = {key: value for key, value in self._given.items() if key not in self.dimensions}
        network = {key: value for key, value in self._network.items() if key not in kept}
        return kept | network | schema.parse(settings)

    def _position_of(self, config: Config) -> dict[str, float]:
        return {
            key: each.position_of(getattr(config, key)) for key, each in self.dimensions.items()
        }


def read_dimensions(pairs: Mapping[str, Any]) -> dict[str, Dimension]:
    """Parse --space. Each entry is LOW..HIGH, a list of values, or one value."""
    dimensions: dict[str, Dimension] = {}
    for written, text in pairs.items():
        is_range = isinstance(text, str) and ".." in text
        values = text.split("..") if is_range else text if isinstance(text, list) else [text]
        parsed = [schema.parse({written: value}, " in --space") for value in values]
        if not (parsed and all(parsed)):
            raise UsageError(f"--space {written} needs values: LOW..HIGH, [A, B, C] or one alone.")
        (key,) = parsed[0]
        if key in _NOT_SEARCHED:
            raise UsageError(f"{key} is the same for every trial. Take it out of --space.")
        values = [each[key] for each in parsed]
        are_numbers = all(type(value) in (int, float) for value in values)
        if is_range and not (are_numbers and len(values) == 2 and values[0] < values[1]):
            raise UsageError(
                f"--space {key}={text} is not a range. Write two numbers as LOW..HIGH, the lower "
                "first, or a list such as [A, B, C]."
            )
        values = sorted(set(values)) if are_numbers else values
        dimensions[key] = Range(*values) if is_range else Choices(tuple(values))
    return dimensions


def without_the_searched(settings: Settings, first: Config) -> Settings:
    """The settings with every searched key back at its default."""
    return settings.without(*_built_in_dimensions(first, first), "first_rollout_steps")


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "[]"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _built_in_dimensions(default: Config, first: Config) -> dict[str, Dimension]:
    """The built-in space. It includes both the defaults and the values that the user gave."""
    choices: dict[str, list[Any]] = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]}
    for key, values in default.algorithm.search_space.items():
        if isinstance(values, Times):
            choices[key] = [math.ceil(getattr(default, key) * factor) for factor in values.factors]
        else:
            choices[key] = list(values)
    if first.ray:  # On Ray, the rollout's size follows the cluster's.
        choices.pop("rollout_steps", None)
    if default.hidden and not first.init_from:
        choices["hidden"] = [tuple(int(n * by) for n in default.hidden) for by in (1 / 2, 2)]
    ends = default.learning_rate / _RATE_FACTOR, default.learning_rate * _RATE_FACTOR
    rates = [float(f"{rate:.3g}") for rate in (*ends, first.learning_rate or ends[0])]
    return {"learning_rate": Range(min(rates), max(rates))} | {
        key: Choices(tuple(sorted({*values, getattr(default, key), getattr(first, key)})))
        for key, values in choices.items()
    }
