"""What a wrapped method calls: it judges whether the class is an env, and times the call."""

from __future__ import annotations

import contextlib
import re
import sys
from _thread import get_ident
from time import perf_counter
from typing import Any, Callable

from . import libraries, stacks
from .counters import CALLS, STEP, STEP_BYTES, STEPS, Ledger
from .decisions import Count, count_for, in_result
from .networks import bytes_in

Function = Callable[..., Any]

_MOST_CLASSES = 1000
_FLAGS = "bool", "bool_"


class Meters:
    """A process's ledgers, and its verdicts on which classes are envs."""

    def __init__(self, open_ledger: Callable[[int], Ledger]) -> None:
        self.ledgers: dict[int, Ledger] = {}
        self._open_ledger = open_ledger
        self._counts: dict[type, Count | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A script's classes are pickled whole, for workers and into checkpoints. Their methods
        must then find the meters of the process that loads them, or do without."""
        return getattr, (sys, "_outpace_meters", None)

    def own_ledger(self) -> Ledger:
        thread = get_ident()
        if thread not in self.ledgers:
            self.ledgers[thread] = self._open_ledger(thread)
        return self.ledgers[thread]

    @staticmethod
    def hide_from(error: BaseException) -> None:
        """Take our frames off a traceback. Before Python 3.11, `raise` puts them back."""
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename.startswith(stacks.OWN_FILES):
            trace = trace.tb_next
        error.__traceback__ = trace

    def trust(self, kind: type) -> None:
        self._counts[kind] = in_result

    def measure(self, method: Function, section: int, is_counted: bool, args: Any, kw: Any) -> Any:
        try:
            env = args[0]
            count, ledger = self._counts[type(env)], self.ledgers[get_ident()]
        except LookupError:
            count = ledger = None
        if ledger is None:  # Outside the handler, or an env's error would be chained to that one.
            return self._meet(method, section, is_counted, args, kw)
        if count is None:
            return method(*args, **kw)
        if section == STEP and not ledger.has_stepped:
            ledger.begin(perf_counter())
        result = ledger.time(section, method, args, kw)
        if is_counted:
            calls = ledger.count(id(env), count(env, result))
            if type(result) is tuple and len(result) > 2 and type(result[2]).__name__ in _FLAGS:
                ledger.hurry(type(env))
            if not calls & (calls - 1):  # Ever more rarely. A quick step may never be sampled.
                _note_caller(ledger, result)
        elif section != STEP:
            ledger.numbers[CALLS + section] += 1
        return result

    def _meet(self, method: Function, section: int, is_counted: bool, args: Any, kw: Any) -> Any:
        """Judge a class by its name, or else by this step."""
        if not args:
            return method(**kw)
        kind, ledger = type(args[0]), self.own_ledger()
        if len(self._counts) > _MOST_CLASSES:
            self._counts.clear()
        if is_named_as(kind, libraries.ENV_CLASSES):
            self._counts[kind] = count_for(kind)
        elif is_named_as(kind, libraries.OTHER_CLASSES):
            self._counts[kind] = None
        if kind in self._counts:
            return self.measure(method, section, is_counted, args, kw)
        began = perf_counter()
        steps = ledger.numbers[STEPS]
        result = method(*args, **kw)
        if is_counted:
            is_innermost = ledger.numbers[STEPS] == steps
            is_env = isinstance(result, (tuple, list)) and 3 <= len(result) <= 6
            is_env |= is_innermost and is_named_as(kind, libraries.LIKELY_ENV_CLASSES)
            self._counts[kind] = in_result if is_env else None
            if is_env and is_innermost:
                _backdate(ledger, began, args[0], result)
            elif is_env:  # A wrapper, so what was counted inside it is taken back.
                ledger.numbers[STEPS] = steps + in_result(args[0], result)
        return result


def is_named_as(kind: type, pattern: str) -> bool:
    return any(re.fullmatch(pattern, base.__name__) for base in kind.__mro__)


def _backdate(ledger: Ledger, began: float, env: Any, result: Any) -> None:
    if not ledger.has_stepped:
        ledger.begin(began)
    ledger.close(STEP, max(began, ledger.since), perf_counter())
    ledger.count(id(env), in_result(env, result))
    _note_caller(ledger, result)


def _note_caller(ledger: Ledger, result: Any) -> None:
    ledger.callers.add(stacks.above(sys._getframe()))
    with contextlib.suppress(Exception):
        ledger.numbers[STEP_BYTES] = bytes_in(result)
