"""Which settings are searched, and over what."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outpace.config import schema
from outpace.config.algorithms import OFF_POLICY
from outpace.config.schema import Config, Settings
from outpace_worker.errors import UsageError

# They say what the task is, or how it is judged.
_NOT_SEARCHED = ("env", "env_args", "algo", "steps", "time", "until_return", "seed", "ray")
_RATE_FACTOR = 10
_WIDE = 8  # A span whose ends differ by this factor is searched by ratios.


@dataclass(frozen=True)
class Span:
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def is_by_ratios(self) -> bool:
        return 0 < _WIDE * self.low <= self.high

    def place_of(self, value: Any) -> float:
        return min(max(self.low if value is None else value, self.low), self.high)

    def value_at(self, place: float) -> float:
        return int(place) if self.is_whole else self.place_of(float(f"{place:.3g}"))

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class Ladder:
    """Neighbours are taken to be alike, so a place is the number of a rung."""

    rungs: tuple[Any, ...]

    @property
    def is_held(self) -> bool:
        return len(self.rungs) == 1

    def place_of(self, value: Any) -> int:
        def distance(place: int) -> float:
            rung = self.rungs[place]
            if isinstance(rung, int | float) and isinstance(value, int | float):
                return abs(rung - value)
            return float(rung != value)

        return min(range(len(self.rungs)), key=distance)

    def value_at(self, place: float) -> Any:
        return self.rungs[int(place)]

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
        """`first` is what the given settings come to, and `usual` what our defaults do."""
        self._given, self._first, self._usual, self._own = given, first, usual, own
        self.dimensions = ({} if is_only_own else _around(usual, first)) | own

    def first(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The place and the settings of the first trial."""
        settings = {key: self._given[key] for key in self.dimensions if key in self._given}
        held = {k: d.rungs[0] for k, d in self._own.items() if isinstance(d, Ladder) and d.is_held}
        return self._place_of(self._first), settings | held

    def defaults(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Likewise for our defaults, as far as the user's own dimensions hold them."""
        place = self._place_of(self._usual)
        return place, self.settings_at({key: place[key] for key in self._own})

    def settings_at(self, place: Mapping[str, float]) -> dict[str, Any]:
        settings = {key: self.dimensions[key].value_at(at) for key, at in place.items()}
        if self._first.algo == "ppo" and {"rollout_steps", "minibatch"} & settings.keys():
            rollout = settings.get("rollout_steps", self._first.rollout_steps)
            minibatch = settings.get("minibatch", self._first.minibatch)
            if minibatch > rollout:
                minibatch = settings["minibatch"] = rollout
            # Rollouts that were given a size would otherwise no longer start small.
            if "rollout_steps" in settings and "first_rollout_steps" not in self._given:
                least = max(minibatch, self._usual.first_rollout_steps)
                settings.setdefault("first_rollout_steps", min(rollout, least))
        return settings

    def whole(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's settings, with all else that the user gave."""
        kept = {key: value for key, value in self._given.items() if key not in self.dimensions}
        return kept | schema.parse(settings)

    def _place_of(self, config: Config) -> dict[str, float]:
        return {key: each.place_of(getattr(config, key)) for key, each in self.dimensions.items()}


def read_dimensions(pairs: Mapping[str, Any], algo: str) -> dict[str, Dimension]:
    """From --space: LOW..HIGH, a list of values, or one value."""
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
    """What is left to our defaults."""
    return settings.without(*_around(first, first), "first_rollout_steps")


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "[]"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _around(usual: Config, first: Config) -> dict[str, Dimension]:
    """It holds both our defaults and what the user gave."""

    def times(key: str, *factors: float) -> list[Any]:
        return [math.ceil(getattr(usual, key) * factor) for factor in factors]

    rungs: dict[str, list[Any]] = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]}
    if usual.algo in OFF_POLICY:
        rungs["minibatch"] = times("minibatch", 1 / 4, 1 / 2, 2)
        rungs["n_step"] = [1, 3, 5]
        rungs["target_rate"] = [0.005, 0.02, 0.08, 0.2]
    else:
        rungs["gae_lambda"] = [0.7, 0.8, 0.9, 0.95, 0.98]
        rungs["entropy"] = [0.0, 0.001, 0.003, 0.01, 0.03]
    if usual.algo == "ppo":
        rungs["rollout_steps"] = times("rollout_steps", 1 / 8, 1 / 4, 1 / 2, 2)
        rungs["minibatch"] = times("minibatch", 1 / 4, 1 / 2, 2, 4)
        rungs["epochs"] = times("epochs", 1 / 4, 1 / 2, 3 / 4, 3 / 2, 2)
        rungs["clip"] = [0.1, 0.2, 0.3, 0.4]
    elif usual.algo == "impala":
        rungs["rollout_steps"] = times("rollout_steps", 1 / 2, 2, 4, 8)
        rungs["epochs"] = [1, 2, 4]
    if first.ray:  # There it follows the cluster's size.
        rungs.pop("rollout_steps", None)
    if usual.hidden and not first.init_from:
        rungs["hidden"] = [tuple(int(n * by) for n in usual.hidden) for by in (1 / 2, 2)]
    ends = usual.learning_rate / _RATE_FACTOR, usual.learning_rate * _RATE_FACTOR
    rates = [float(f"{rate:.3g}") for rate in (*ends, first.learning_rate or ends[0])]
    return {"learning_rate": Span(min(rates), max(rates))} | {
        key: Ladder(tuple(sorted({*values, getattr(usual, key), getattr(first, key)})))
        for key, values in rungs.items()
    }
