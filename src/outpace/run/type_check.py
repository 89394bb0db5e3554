"""Check that data read from JSON has numbers wherever its type annotations say so."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


def require_numbers(value: Any, annotation: Any, name: str) -> None:
    """Raise ValueError if a number has the wrong type. Containers are checked recursively."""
    origin, args = get_origin(annotation), get_args(annotation)
    if annotation in (int, float, bool):
        if not isinstance(value, int | float if annotation is float else int):
            expected = {int: "a whole number", float: "a number", bool: "true or false"}[annotation]
            raise ValueError(f"{name} must be {expected}, not {value!r:.40}")
    elif origin is UnionType and args[1:] == (type(None),) and value is not None:
        require_numbers(value, args[0], name)
    elif origin is dict:
        for key, item in dict(value).items():
            require_numbers(item, args[1], f"{name}.{key}")
    elif origin is list or (origin is tuple and args[-1] is ...):
        for item in value:
            require_numbers(item, args[0], f"each of {name}")
    elif dataclasses.is_dataclass(annotation):
        hints = _type_hints(annotation)
        for field in dataclasses.fields(annotation):
            require_numbers(getattr(value, field.name), hints[field.name], field.name)
