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
class Span:
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def is_by_ratios(self) -> bool:
        return 0 < _LOG_SCALE_RATIO * self.low <= self.high

    def position_of(self, value: Any) -> float:
        return min(max(self.low if value is None else value, self.low), self.high)

    def value_at(self, position: float) -> float:
        return int(position) if self.is_whole else self.position_of(float(f"{position:.3g}"))

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class Ladder:
    """An ordered list of values. The search picks an index, and treats neighbours as similar."""

    rungs: tuple[Any, ...]

    @property
    def is_held(self) -> bool:
        return len(self.rungs) == 1

    def position_of(self, value: Any) -> int:
        def distance(position: int) -> float:
            rung = self.rungs[position]
            if isinstance(rung, int | float) and isinstance(value, int | float):
                return abs(rung - value)
            return float(rung != value)

        return min(range(len(self.rungs)), key=distance)

    def value_at(self, position: float) -> Any:
        return self.rungs[int(position)]

    def __str__(self) -> str:
        return f"[{', '.join(map(shown, self.rungs))}]"


Dimension = Span | Ladder


class Space:
    def __init__(
        self,
        given: Mapping[str, Any],
        first: Config,
        usual: Config,
        own: dict[str, Dimension],
        is_only_own: bool,
    ) -> None:
        """`first` is the config from the given settings, and `usual` from the defaults."""
        self._given, self._first, self._usual, self._own = given, first, usual, own
        self.dimensions = ({} if is_only_own else _built_in_dimensions(usual, first)) | own

    def first(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The first trial's position in the space, and its settings."""
        settings = {key: self._given[key] for key in self.dimensions if key in self._given}
        held = {k: d.rungs[0] for k, d in self._own.items() if isinstance(d, Ladder) and d.is_held}
        return self._position_of(self._first), settings | held

    def defaults(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The same for the defaults, moved to the nearest point of the user's own dimensions."""
        position = self._position_of(self._usual)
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
                least = max(minibatch, self._usual.first_rollout_steps)
                settings.setdefault("first_rollout_steps", min(rollout, least))
        return settings

    def whole(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's settings, with everything else that the user gave."""
        kept = {key: value for key, value in self._given.items() if key not in self.dimensions}
        return kept | schema.parse(settings)

    def _position_of(self, config: Config) -> dict[str, float]:
        return {
            key: each.position_of(getattr(config, key)) for key, each in self.dimensions.items()
        }


def read_dimensions(pairs: Mapping[str, Any], algo: str) -> dict[str, Dimension]:
    """Parse --space. Each entry is LOW..HIGH, a list of values, or one value."""
    dimensions: dict[str, Dimension] = {}
    for written, text in pairs.items():
        is_span = isinstance(text, str) and ".." in text
        values = text.split("..") if is_span else text if isinstance(text, list) else [text]
        parsed = [schema.parse({written: value}, " in --space") for value in values]
        if not (parsed and all(parsed)):
            raise UsageError(f"--space {written} needs values: LOW..HIGH, [A, B, C] or one alone.")
        (key,) = parsed[0]
        if key in _NOT_SEARCHED:
            raise UsageError(f"{key} is the same for every trial. Take it out of --space.")
        schema.refuse_what_would_be_ignored(Settings.of({"algo": algo, key: True}))
        rungs = [each[key] for each in parsed]
        are_numbers = all(type(rung) in (int, float) for rung in rungs)
        if is_span and not (are_numbers and len(rungs) == 2 and rungs[0] < rungs[1]):
            raise UsageError(
                f"--space {key}={text} is no span. Write two numbers as LOW..HIGH, the lower "
                "first, or a list such as [A, B, C]."
            )
        rungs = sorted(set(rungs)) if are_numbers else rungs
        dimensions[key] = Span(*rungs) if is_span else Ladder(tuple(rungs))
    return dimensions


def without_the_searched(settings: Settings, first: Config) -> Settings:
    """The settings with every searched key back at its default."""
    return settings.without(*_built_in_dimensions(first, first), "first_rollout_steps")


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "[]"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _built_in_dimensions(usual: Config, first: Config) -> dict[str, Dimension]:
    """The built-in space. It includes both the defaults and the values that the user gave."""
    rungs: dict[str, list[Any]] = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]}
    for key, values in usual.algorithm.search_space.items():
        if isinstance(values, Times):
            rungs[key] = [math.ceil(getattr(usual, key) * factor) for factor in values.factors]
        else:
            rungs[key] = list(values)
    if first.ray:  # On Ray, the rollout's size follows the cluster's.
        rungs.pop("rollout_steps", None)
    if usual.hidden and not first.init_from:
        rungs["hidden"] = [tuple(int(n * by) for n in usual.hidden) for by in (1 / 2, 2)]
    ends = usual.learning_rate / _RATE_FACTOR, usual.learning_rate * _RATE_FACTOR
    rates = [float(f"{rate:.3g}") for rate in (*ends, first.learning_rate or ends[0])]
    return {"learning_rate": Span(min(rates), max(rates))} | {
        key: Ladder(tuple(sorted({*values, getattr(usual, key), getattr(first, key)})))
        for key, values in rungs.items()
    }
