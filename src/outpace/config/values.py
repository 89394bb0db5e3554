"""Parsers for setting values. Each takes what people write, or says what it wanted instead."""

from __future__ import annotations

import math
import numbers
import os
import re
import shutil
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from outpace_worker import names
from outpace_worker.errors import UsageError

Parse = Callable[[Any], Any]

_MOST_LAYERS = 100
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|sec|s|min|m|hr|h|d)\s*"
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


class Wanted(Exception):
    """Says what a value should have been, to follow the words "must be"."""


def checked(name: str, parse: Parse, value: Any) -> Any:
    """The parsed value, or an error that tells the user what `name` must be."""
    try:
        return parse(value)
    except Wanted as wanted:
        raise UsageError(f"{name} must be {wanted}, not {value!r:.80}.") from None


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parse:
    wanted = "a number"
    if high < math.inf:
        wanted += f" above {low:g}, up to {high:g}" if above else f" from {low:g} to {high:g}"
    elif low > -math.inf:
        wanted += f" above {low:g}" if above else f" of {low:g} or more"

    def parse(value: Any) -> float:
        result = float(_decimal(value, wanted))
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise Wanted(wanted)
        return result

    return parse


def count(low: int = 1, high: int | None = None) -> Parse:
    wanted = f"a whole number of {low} or more" + (", such as 64, 5.0e4, 50k or 2M" if low else "")
    wanted = f"a whole number from {low} to {high:,}" if high else wanted

    def parse(value: Any) -> int:
        multiple = 1
        if isinstance(value, str) and value.strip()[-1:].lower() in _MULTIPLES:
            value, multiple = value.strip()[:-1], _MULTIPLES[value.strip()[-1].lower()]
        result = _decimal(value, wanted)
        if not 0 <= result < 2**63 or not low <= result * multiple < 2**63 or result * multiple % 1:
            raise Wanted(wanted)
        if high and result * multiple > high:
            raise Wanted(wanted)
        return int(result * multiple)

    return parse


def duration(value: Any) -> float:
    wanted = "a length of time above zero, such as 90s, 10m or 1h30m"
    text = str(value).strip().lower()
    if re.fullmatch(f"({_DURATION_PART})+", text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))
    elif re.fullmatch(r"\d+:[0-5]\d:[0-5]\d", text):
        seconds = sum(int(n) * 60**place for place, n in enumerate(reversed(text.split(":"))))
    elif hasattr(value, "total_seconds"):
        seconds = value.total_seconds()
    else:
        seconds = float(_decimal(value, wanted))
    if not 0 < seconds < math.inf:
        raise Wanted(wanted)
    return float(seconds)


def steps_or_duration(value: Any) -> int | str:
    """A number of steps, or seconds as text such as "60s". 2M is steps, and 2m is minutes."""
    text = str(value).strip()
    try:
        if not text.endswith("m") and not text.lower().endswith(("s", "h", "d", "n", "c", "r")):
            return int(count()(value))
        return f"{duration(text):f}".rstrip("0").rstrip(".") + "s"
    except Wanted:
        raise Wanted("a time such as 60s, or a number of steps such as 100k") from None


def size(value: Any) -> int:
    """Bytes. A unit is needed below a megabyte, since a bare 500 is not meant as bytes."""
    wanted = "an amount of memory, such as 500MB or 4GB"
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
    if not match:
        raise Wanted(wanted)
    result = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if result < 10**6:
        raise Wanted(wanted)
    return int(result)


def zero_or_one(value: Any) -> int:
    return int(one_of("0", "1")(value))


def flag(value: Any) -> bool:
    if str(value).strip().lower() not in _TRUTH:
        raise Wanted("true or false")
    return _TRUTH[str(value).strip().lower()]


def one_of(*choices: str) -> Parse:
    def parse(value: Any) -> str:
        if str(value).strip().lower() not in choices:
            raise Wanted(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return str(value).strip().lower()

    return parse


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value).strip().lower()):
        raise Wanted("auto, cpu, cuda, cuda:N or mps")
    return str(value).strip().lower()


def address(value: Any) -> str:
    """Whether anything is there is no question yet, since a run must load without its cluster."""
    if not (isinstance(value, str) and value.strip()):
        raise Wanted("HOST:PORT, auto or local")
    return value.strip().lower()


def widths(value: Any) -> tuple[int, ...]:
    wanted = f"a list of up to {_MOST_LAYERS} layer widths, such as [64, 64]"
    layers = _counts(value, wanted)
    if len(layers) > _MOST_LAYERS:
        raise Wanted(wanted)
    return layers


def image_size(value: Any) -> tuple[int, int]:
    wanted = "a side, or a height and a width, of 8 to 8,192 pixels, such as 84 or [60, 80]"
    sides = _counts(value, wanted)
    if len(sides) not in (1, 2) or min(sides) < 8 or max(sides) > 8192:
        raise Wanted(wanted)
    return sides[0], sides[-1]


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise Wanted("a path")
    return names.full_path(value)


def interpreter(value: Any) -> str:
    """A program, by its path or on PATH, or the folder of an environment that has one.

    One that is missing is no error yet, since a run must load on a machine that lacks it.
    """
    given = path(value)
    inside = [os.path.join(given, *parts, "python") for parts in (["bin"], ["Scripts"], [])]
    for candidate in (given, os.fspath(value), *inside):
        if found := shutil.which(candidate):
            return os.path.abspath(found)  # Not resolved: a virtual environment's is a link.
    return given


def code(value: Any) -> Any:
    """A name such as file.py:Name, or from Python the thing itself."""
    if isinstance(value, str) and value.strip():
        return value.strip()
    if not (callable(value) or hasattr(value, "step")):
        raise Wanted("a name such as file.py:Name")
    return value


def keywords(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise Wanted("a mapping of names to values")
    return dict(value)


def _counts(value: Any, wanted: str) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [part for part in re.split(r"[\s,x]+", value.strip("[]() ")) if part]
    try:
        return tuple(map(count(), value if isinstance(value, list | tuple) else [value]))
    except Wanted:
        raise Wanted(wanted) from None


def _decimal(value: Any, wanted: str) -> Decimal:
    """Exact, so that 1.1k is a whole number."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise Wanted(wanted)
    text = str(value).strip()
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3}){2,}", text):  # One comma might be a decimal point.
        text = text.replace(",", "")
    try:
        result = Decimal(text)
    except InvalidOperation:
        raise Wanted(wanted) from None
    if not result.is_finite():
        raise Wanted(wanted)
    return result
