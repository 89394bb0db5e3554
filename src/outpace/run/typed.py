"""Check that what was read from JSON has numbers where its type says so."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

_hints: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


def require_numbers(value: Any, kind: Any, name: str) -> None:
    """Raises ValueError. `kind` is a type annotation, and a dataclass is checked field by field."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind in (int, float, bool):
        if not isinstance(value, int | float if kind is float else int):
            wanted = {int: "a whole number", float: "a number", bool: "true or false"}[kind]
            raise ValueError(f"{name} must be {wanted}, not {value!r:.40}")
    elif origin is UnionType and inner[1:] == (type(None),) and value is not None:
        require_numbers(value, inner[0], name)
    elif origin is dict:
        for key, item in dict(value).items():
            require_numbers(item, inner[1], f"{name}.{key}")
    elif origin is list or (origin is tuple and inner[-1] is ...):
        for item in value:
            require_numbers(item, inner[0], f"each of {name}")
    elif dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            require_numbers(getattr(value, field.name), _hints(kind)[field.name], field.name)
