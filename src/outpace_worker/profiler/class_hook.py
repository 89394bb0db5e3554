"""Wrap the methods of each env class at the moment that the class is defined."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
from types import CodeType, FunctionType
from typing import Any

from . import libraries
from .counters import RENDER, RESET, STEP
from .timers import EnvTimer, Function, has_base_named
from .wrapping import is_timed, timed

# For each method: its section, and whether a call counts as a step.
_METHODS = {
    **dict.fromkeys(libraries.STEP_METHODS, (STEP, True)),
    **dict.fromkeys(libraries.SEND_METHODS, (STEP, False)),
    **dict.fromkeys(libraries.RESET_METHODS, (RESET, False)),
    **dict.fromkeys(libraries.RENDER_METHODS, (RENDER, False)),
}
# Flags of a code object. `inspect` has them too, but is slow to import.
_IS_FUNCTION = 0x1
_IS_GENERATOR_OR_COROUTINE = 0x20 | 0x80 | 0x200


class ClassHook:
    """Replaces `builtins.__build_class__`, which every `class` statement calls."""

    def __init__(self, timer: EnvTimer) -> None:
        self._timer = timer
        self._build: Function = builtins.__build_class__
        # The latest calling code, with (first line, may be an env) for each class body in it.
        self._cache: tuple[CodeType | None, list[tuple[int, bool]]] = (None, [])

    @property
    def __call__(self) -> Function:
        """Choose the function that builds the class.

        This is a property so that it has returned before the class is built. A metaclass that
        inspects its caller's frame, as Pydantic's does, then finds no frame of the profiler's.
        """
        caller = sys._getframe(1)
        return self._build_env if self._may_be_env(caller.f_code, caller.f_lineno) else self._build

    def __getattr__(self, name: str) -> Any:
        return getattr(self._build, name)

    def _may_be_env(self, code: CodeType, line: int) -> bool:
        """Guess from its compiled body whether the class defined at `line` is an env."""
        cached_code, bodies = self._cache
        if cached_code is not code:
            inner = [each for each in code.co_consts if isinstance(each, CodeType)]
            bodies = [
                (body.co_firstlineno, _looks_like_an_env(body))
                for body in inner
                # Numba would try to compile the wrappers of a jitclass.
                if not body.co_flags & _IS_FUNCTION and "jitclass" not in code.co_names
            ]
            self._cache = code, bodies
        return max((body for body in bodies if body[0] <= (line or 0)), default=(0, False))[1]

    def _build_env(self, *args: Any, **kwargs: Any) -> Any:
        try:
            cls = self._build(*args, **kwargs)
        except BaseException as error:
            self._timer.hide_own_frames(error)
            raise
        with contextlib.suppress(Exception):  # A metaclass may forbid setting attributes.
            if _has_env_methods(cls):
                for base in cls.__mro__:
                    self._wrap_methods(base)
        return cls

    def _wrap_methods(self, cls: type) -> None:
        known = libraries.libraries_of(cls.__module__)
        only_forwards_steps = any(cls.__name__ in library.plain_wrappers for library in known)
        for name, (section, is_counted) in _METHODS.items():
            method: Any = vars(cls).get(name)
            if _can_wrap(method) and not (only_forwards_steps and section == STEP):
                setattr(cls, name, timed(self._timer, method, section, is_counted))


def _looks_like_an_env(body: CodeType) -> bool:
    has_env_name = re.fullmatch(libraries.ENV_CLASSES, body.co_name)
    return bool(has_env_name) or not _METHODS.keys().isdisjoint(body.co_names)


def _has_env_methods(cls: type) -> bool:
    """Return whether the class has `step` and `reset`, and is not named like an agent."""
    if not {name for base in cls.__mro__ for name in vars(base)} >= {"step", "reset"}:
        return False
    is_named_env = has_base_named(cls, libraries.ENV_CLASSES)
    return is_named_env or not has_base_named(cls, libraries.NON_ENV_CLASSES)


def _can_wrap(method: Any) -> bool:
    return (
        isinstance(method, FunctionType)
        and not method.__code__.co_flags & _IS_GENERATOR_OR_COROUTINE
        and not is_timed(method)
    )
