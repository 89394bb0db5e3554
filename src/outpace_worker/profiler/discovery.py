"""Find envs as their classes are made, and the table's functions as their modules are imported."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
from types import CodeType, FunctionType
from typing import Any

from . import libraries
from .counters import RENDER, RESET, STEP
from .timers import Function, Meters, is_named_as
from .wrapping import counting_gradients, is_timed, timed

_METHODS = {
    **dict.fromkeys(libraries.STEP_METHODS, (STEP, True)),
    **dict.fromkeys(libraries.SEND_METHODS, (STEP, False)),
    **dict.fromkeys(libraries.RESET_METHODS, (RESET, False)),
    **dict.fromkeys(libraries.RENDER_METHODS, (RENDER, False)),
}
_IS_FUNCTION, _RETURNS_AT_ONCE = 0x1, 0x20 | 0x80 | 0x200  # Flags; generators and coroutines.


class Discovery:
    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._build: Function = builtins.__build_class__
        self._awaited = {
            name: name in library.steps
            for library in libraries.LIBRARIES
            for name in (*library.steps, *library.gradients)
        }
        self._bodies: tuple[CodeType | None, list[tuple[int, bool]]] = (None, [])

    @property
    def __call__(self) -> Function:
        """What a `class` statement calls, once this stands for `__build_class__`.

        A property has returned before the class is built. So a metaclass that looks at its caller's
        frame, as Pydantic's does, finds no frame of ours, unless the class may be an env.
        """
        caller = sys._getframe(1)
        return self._build_env if self._may_be_env(caller.f_code, caller.f_lineno) else self._build

    def __getattr__(self, name: str) -> Any:
        return getattr(self._build, name)

    def look_at_modules(self) -> None:
        for name, is_step in list(self._awaited.items()):
            module, path = name.split(":")
            if module in sys.modules:
                with contextlib.suppress(AttributeError, TypeError, KeyError):  # Still importing.
                    self._replace(sys.modules[module], path.split("."), is_step)
                    del self._awaited[name]

    def _replace(self, owner: Any, path: list[str], is_step: bool) -> None:
        for name in path[:-1]:
            owner = getattr(owner, name)
        found = getattr(owner, path[-1])
        if is_step:
            self._meters.trust(owner)
            setattr(owner, path[-1], timed(self._meters, found, STEP, is_counted=True))
        else:
            setattr(owner, path[-1], counting_gradients(self._meters, found))

    def _may_be_env(self, code: CodeType, line: int) -> bool:
        known, bodies = self._bodies
        if known is not code:
            inner = [each for each in code.co_consts if isinstance(each, CodeType)]
            bodies = [
                (body.co_firstlineno, _looks_like_an_env(body))
                for body in inner
                # Numba would try to compile the meters.
                if not body.co_flags & _IS_FUNCTION and "jitclass" not in code.co_names
            ]
            self._bodies = code, bodies
        return max((body for body in bodies if body[0] <= (line or 0)), default=(0, False))[1]

    def _build_env(self, *args: Any, **kwargs: Any) -> Any:
        try:
            kind = self._build(*args, **kwargs)
        except BaseException as error:
            self._meters.hide_from(error)
            raise
        with contextlib.suppress(Exception):  # A metaclass may refuse.
            self._meter(kind)
        return kind

    def _meter(self, kind: type) -> None:
        names = {name for base in kind.__mro__ for name in vars(base)}
        is_env = is_named_as(kind, libraries.ENV_CLASSES)
        if names >= {"step", "reset"} and (
            is_env or not is_named_as(kind, libraries.OTHER_CLASSES)
        ):
            for base in kind.__mro__:
                self._meter_own_methods(base)

    def _meter_own_methods(self, kind: type) -> None:
        known = libraries.covering(kind.__module__)
        passes_on = any(kind.__name__ in library.plain_wrappers for library in known)
        for name, (section, is_counted) in _METHODS.items():
            method: Any = vars(kind).get(name)
            if _is_plain(method) and not is_timed(method) and not (passes_on and section == STEP):
                setattr(kind, name, timed(self._meters, method, section, is_counted))


def _looks_like_an_env(body: CodeType) -> bool:
    is_named = re.fullmatch(libraries.ENV_CLASSES, body.co_name)
    return bool(is_named) or not _METHODS.keys().isdisjoint(body.co_names)


def _is_plain(method: Any) -> bool:
    return isinstance(method, FunctionType) and not method.__code__.co_flags & _RETURNS_AT_ONCE
