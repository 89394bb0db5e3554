"""Parsers for the values of settings. Each returns the value or raises `InvalidValue`."""

from __future__ import annotations

import math
import numbers
import os
import re
import shutil
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from outpace.config.algorithms import one_of_these
from outpace_worker import names
from outpace_worker.errors import UsageError

Parse = Callable[[Any], Any]

_MAX_LAYERS = 100
_MAX_INT = 2**63 - 1
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|sec|s|min|m|hr|h|d)\s*"
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class InvalidValue(Exception):
    """The message describes a valid value, and completes the sentence "NAME must be ..."."""


def checked(name: str, parse: Parse, value: Any) -> Any:
    """Return the parsed value, or raise an error that says what `name` must be."""
    try:
        return parse(value)
    except InvalidValue as error:
        raise UsageError(f"{name} must be {error}, not {value!r:.80}.") from None


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parse:
    expected = "a number"
    if high < math.inf:
        expected += f" above {low:g}, up to {high:g}" if above else f" from {low:g} to {high:g}"
    elif low > -math.inf:
        expected += f" above {low:g}" if above else f" of {low:g} or more"

    def parse(value: Any) -> float:
        result = float(_decimal(value, expected))
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise InvalidValue(expected)
        return result

    return parse


def count(low: int = 1, high: int | None = None) -> Parse:
    if high:
        expected = f"a whole number from {low} to {high:,}"
    elif low:
        expected = f"a whole number of {low} or more, such as 64, 5.0e4, 50k or 2M"
    else:
        expected = "a whole number of 0 or more"

    def parse(value: Any) -> int:
        multiple = 1
        if isinstance(value, str) and value.strip()[-1:].lower() in _MULTIPLES:
            value, multiple = value.strip()[:-1], _MULTIPLES[value.strip()[-1].lower()]
        result = _decimal(value, expected)
        if 0 <= result <= _MAX_INT:  # A far larger number would overflow when multiplied.
            result *= multiple
        if not low <= result <= (high or _MAX_INT) or result % 1:
            raise InvalidValue(expected)
        return int(result)

    return parse


def duration(value: Any) -> float:
    expected = "a length of time above zero, such as 90s, 10m or 1h30m"
    text = str(value).strip().lower()
    if re.fullmatch(f"({_DURATION_PART})+", text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))
    elif re.fullmatch(r"\d+:[0-5]\d:[0-5]\d", text):
        hours, minutes, seconds = map(float, text.split(":"))
        seconds += 3600 * hours + 60 * minutes
    elif hasattr(value, "total_seconds"):
        seconds = value.total_seconds()
    else:
        seconds = float(_decimal(value, expected))
    if not 0 < seconds < math.inf:
        raise InvalidValue(expected)
    return float(seconds)


def steps_or_duration(value: Any) -> int | str:
    """Return a number of steps, or seconds as text such as "60s". 2M is steps; 2m is minutes."""
    text = str(value).strip()
    try:
        if text.lower().endswith(tuple(_SECONDS)) and not text.endswith("M"):
            return f"{duration(text):f}".rstrip("0").rstrip(".") + "s"
        return int(count()(value))
    except InvalidValue:
        raise InvalidValue("a time such as 60s, or a number of steps such as 100k") from None


def size(value: Any) -> int:
    """Return a number of bytes. Less than 1 MB is rejected, as a unit is probably missing."""
    expected = "an amount of memory, such as 500MB or 4GB"
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
    if not match:
        raise InvalidValue(expected)
    result = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if result < 10**6:
        raise InvalidValue(expected)
    return int(result)


def zero_or_one(value: Any) -> int:
    return int(one_of("0", "1")(value))


def flag(value: Any) -> bool:
    if str(value).strip().lower() not in _BOOLEANS:
        raise InvalidValue("true or false")
    return _BOOLEANS[str(value).strip().lower()]


def one_of(*choices: str) -> Parse:
    def parse(value: Any) -> str:
        if str(value).strip().lower() not in choices:
            raise InvalidValue(one_of_these([*choices]))
        return str(value).strip().lower()

    return parse


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value).strip().lower()):
        raise InvalidValue("auto, cpu, cuda, cuda:N or mps")
    return str(value).strip().lower()


def address(value: Any) -> str:
    """Parse a Ray address without connecting, since a run must load without its cluster."""
    if not (isinstance(value, str) and value.strip()):
        raise InvalidValue("HOST:PORT, auto or local")
    return value.strip().lower()


def widths(value: Any) -> tuple[int, ...]:
    expected = f"a list of up to {_MAX_LAYERS} layer widths, such as [64, 64]"
    layers = _counts(value, expected)
    if len(layers) > _MAX_LAYERS:
        raise InvalidValue(expected)
    return layers


def image_size(value: Any) -> tuple[int, int]:
    expected = "a side, or a height and a width, of 8 to 8,192 pixels, such as 84 or [60, 80]"
    sides = _counts(value, expected)
    if len(sides) not in (1, 2) or min(sides) < 8 or max(sides) > 8192:
        raise InvalidValue(expected)
    return sides[0], sides[-1]


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InvalidValue("a path")
    return names.full_path(value)


def demo_paths(value: Any) -> tuple[str, ...] | None:
    """Each is a path, or the id of a Minari data set."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in items):
        raise InvalidValue("a path, or a list of paths")

    def is_id(text: str) -> bool:
        return bool(re.fullmatch(r"[\w/-]+-v\d+", text)) and not os.path.exists(text)

    return tuple(each if is_id(each) else path(each) for each in map(os.fspath, items)) or None


def keys(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip(" '\"") for part in value.strip("[]() ").split(",") if part.strip()]
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | int) and each != "" for each in items):
        raise InvalidValue("a list of the observation's keys, such as [state]")
    return tuple(map(str, items))


def patterns_by_name(value: Any) -> dict[str, list[str]]:
    expected = "a list of agents' names for each name, such as {hunters: ['wolf_*', 'fox']}"
    if not isinstance(value, Mapping):
        raise InvalidValue(expected)
    try:
        patterns = {str(name): list(keys(own)) for name, own in value.items()}
    except InvalidValue:
        raise InvalidValue(expected) from None
    if not (all(patterns) and all(patterns.values())):
        raise InvalidValue(expected)
    return patterns


def interpreter(value: Any) -> str:
    """Find a Python interpreter from its path, its name on PATH, or its environment's folder.

    A missing interpreter is not an error here, since a run must load on a machine without it.
    """
    full_path = path(value)
    inside = [os.path.join(full_path, *parts, "python") for parts in (["bin"], ["Scripts"], [])]
    for candidate in (full_path, os.fspath(value), *inside):
        if found := shutil.which(candidate):
            return os.path.abspath(found)  # A venv's python is a symlink that must be kept.
    return full_path


def code(value: Any) -> Any:
    """Accept a name such as file.py:Name, or a callable or an env from Python."""
    if isinstance(value, str) and value.strip():
        return value.strip()
    if not (callable(value) or hasattr(value, "step")):
        raise InvalidValue("a name such as file.py:Name")
    return value


def callbacks(value: Any) -> Any:
    def one(each: Any) -> Any:
        return each if hasattr(each, "on_evaluation") else code(each)

    return tuple(map(one, value)) or None if type(value) in (list, tuple) else one(value)


def keywords(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidValue("a mapping of names to values")
    return dict(value)


def _counts(value: Any, expected: str) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [part for part in re.split(r"[\s,x]+", value.strip("[]() ")) if part]
    try:
        return tuple(map(count(), value if isinstance(value, list | tuple) else [value]))
    except InvalidValue:
        raise InvalidValue(expected) from None


def _decimal(value: Any, expected: str) -> Decimal:
    """Parse a number without rounding, so that 1.1k is a whole number."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise InvalidValue(expected)
    text = str(value).strip()
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3}){2,}", text):  # One comma might be a decimal point.
        text = text.replace(",", "")
    try:
        result = Decimal(text)
    except InvalidOperation:
        raise InvalidValue(expected) from None
    if not result.is_finite():
        raise InvalidValue(expected)
    return result
