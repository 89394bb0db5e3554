"""Decide whether a wrapped method belongs to an env, and time the call if it does."""

from __future__ import annotations

import contextlib
import re
import sys
from _thread import get_ident
from time import perf_counter
from typing import Any, Callable

from . import libraries, stacks
from .counters import CALLS, STEP, STEP_BYTES, STEPS, ThreadCounters
from .networks import bytes_in
from .step_counts import CountSteps, step_counter_for, steps_in_result

Function = Callable[..., Any]

SYS_ATTRIBUTE = "_outpace_timer"  # The probe stores the process's timer in `sys` under this name.
_MAX_CLASSES = 1000
_BOOL_TYPES = "bool", "bool_"


class EnvTimer:
    """Holds the counters of each thread in a process, and knows which classes are envs."""

    def __init__(self, new_counters: Callable[[int], ThreadCounters]) -> None:
        self.threads: dict[int, ThreadCounters] = {}
        self._new_counters = new_counters
        self._step_counters: dict[type, CountSteps | None] = {}  # None if the class is no env.

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the timer of the loading process, or as None if it is not being profiled.

        cloudpickle sends a script's classes by value, wrappers included, to workers and into files.
        """
        return getattr, (sys, SYS_ATTRIBUTE, None)

    def current_counters(self) -> ThreadCounters:
        thread = get_ident()
        if thread not in self.threads:
            self.threads[thread] = self._new_counters(thread)
        return self.threads[thread]

    @staticmethod
    def hide_own_frames(error: BaseException) -> None:
        """Remove the probe's frames from a traceback. Before Python 3.11 `raise` adds one back."""
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename.startswith(stacks.PROBE_FOLDER):
            trace = trace.tb_next
        error.__traceback__ = trace

    def register_env_class(self, cls: type) -> None:
        self._step_counters[cls] = steps_in_result

    def call(self, method: Function, section: int, is_counted: bool, args: Any, kwargs: Any) -> Any:
        try:
            env = args[0]
            count, counters = self._step_counters[type(env)], self.threads[get_ident()]
        except LookupError:
            count = counters = None
        # This is outside the handler, or an env's error would be chained to the LookupError.
        if counters is None:
            return self._first_call(method, section, is_counted, args, kwargs)
        if count is None:
            return method(*args, **kwargs)
        if section == STEP and not counters.has_stepped:
            counters.start_first_step(perf_counter())
        result = counters.time_call(section, method, args, kwargs)
        if is_counted:
            was_slow = counters.fast_class is None
            calls = counters.count_steps(id(env), count(env, result))
            if (
                type(result) is tuple
                and len(result) > 2
                and type(result[2]).__name__ in _BOOL_TYPES
            ):
                counters.allow_fast_path(type(env))
            # The sampler may never catch a fast step, so save the stack at calls 1, 2, 4, 8...
            # The fast path saves none, so also save it each time that path is allowed again.
            if not calls & (calls - 1) or (was_slow and counters.fast_class):
                _save_step_stack(counters, result)
        elif section != STEP:
            counters.values[CALLS + section] += 1
        return result

    def _first_call(
        self, method: Function, section: int, is_counted: bool, args: Any, kwargs: Any
    ) -> Any:
        """Decide whether the class is an env: by its name, or else by what its step returns."""
        if not args:
            return method(**kwargs)
        cls, counters = type(args[0]), self.current_counters()
        if len(self._step_counters) > _MAX_CLASSES:
            self._step_counters.clear()
        if has_base_named(cls, libraries.ENV_CLASSES):
            self._step_counters[cls] = step_counter_for(cls)
        elif has_base_named(cls, libraries.NON_ENV_CLASSES):
            self._step_counters[cls] = None
        if cls in self._step_counters:
            return self.call(method, section, is_counted, args, kwargs)
        start, steps_before = perf_counter(), counters.values[STEPS]
        result = method(*args, **kwargs)
        if is_counted:
            self._classify_by_result(args[0], result, start, steps_before)
        return result

    def _classify_by_result(self, env: Any, result: Any, start: float, steps_before: float) -> None:
        """Decide from a finished step whether `env` is an env, and count that step if it is."""
        counters = self.current_counters()
        is_wrapper = counters.values[STEPS] != steps_before
        is_env = (isinstance(result, (tuple, list)) and 3 <= len(result) <= 6) or (
            not is_wrapper and has_base_named(type(env), libraries.LIKELY_ENV_CLASSES)
        )
        self._step_counters[type(env)] = steps_in_result if is_env else None
        if is_env and is_wrapper:  # The wrapper's count replaces the counts made inside it.
            counters.values[STEPS] = steps_before + steps_in_result(env, result)
        elif is_env:
            if not counters.has_stepped:
                counters.start_first_step(start)
            counters.end_section(STEP, max(start, counters.section_start), perf_counter())
            counters.count_steps(id(env), steps_in_result(env, result))
            _save_step_stack(counters, result)


def has_base_named(cls: type, pattern: str) -> bool:
    """Return whether the name of the class, or of any of its bases, matches."""
    return any(re.fullmatch(pattern, base.__name__) for base in cls.__mro__)


def _save_step_stack(counters: ThreadCounters, result: Any) -> None:
    counters.step_stacks.add(stacks.stack_from(sys._getframe()))
    with contextlib.suppress(Exception):
        counters.values[STEP_BYTES] = bytes_in(result)
