"""Wrap a function in a meter, with no effect on what it does or on how it looks."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any

from . import stacks
from .counters import STEPS, Ledger
from .timers import Function, Meters

_MOST_PLACES = 100
_HAS_ARGS, _HAS_KEYWORDS = 0x4, 0x8  # A code's flags.
# It is written out with the method's own parameters, since old code reads `__code__` to tell which
# API an env has, and since *args is three times as slow. It may be pickled with its class, and run
# where there is no Outpace, so it uses no globals.
_METER = """
def make(_meters, _method, _section, _is_counted, _thread):
    def outpace_meter({parameters}):
        try:
            if _meters is not None:
                _ledger = _meters.ledgers.get(_thread())
                if _ledger is None or _ledger.section < _section:
                    if {may_hurry} and _ledger and _ledger.quick_kind is {first}.__class__:
                        return _ledger.time_quick_step(_method, {positional})
                    return _meters.measure(
                        _method, _section, _is_counted, ({positional},), {{{named}}}
                    )
            return _method({positional}, {keywords})
        except BaseException as _error:
            if _meters is not None:
                _meters.hide_from(_error)
            raise
    return outpace_meter
"""


def timed(meters: Meters, method: Any, section: int, is_counted: bool) -> Function:
    written = method if isinstance(method, FunctionType) else lambda *args, **keywords: None
    made: dict[str, Any] = {}
    exec(compile(_source(written.__code__, is_counted), __file__, "exec"), made)
    meter = made["make"](meters, method, section, is_counted, get_ident)
    disguised: Any = FunctionType(
        meter.__code__, written.__globals__, None, written.__defaults__, meter.__closure__
    )
    disguised.__kwdefaults__ = written.__kwdefaults__
    disguised.autograph_info__ = None  # Or tf.function would translate the meter's source.
    return functools.update_wrapper(disguised, method)


def _source(code: CodeType, is_counted: bool) -> str:
    names = iter(code.co_varnames)
    plain, named = (list(islice(names, n)) for n in (code.co_argcount, code.co_kwonlyargcount))
    rest = [f"*{next(names)}"] if code.co_flags & _HAS_ARGS else []
    more = [f"**{next(names)}"] if code.co_flags & _HAS_KEYWORDS else []
    may_hurry = is_counted and len(plain) == 2 and not (named or rest or more)
    return _METER.format(
        parameters=", ".join(plain + (rest or ["*"] * bool(named)) + named + more),
        positional=", ".join(plain + rest),
        keywords=", ".join([f"{name}={name}" for name in named] + more),
        named=", ".join([f"{name!r}: {name}" for name in named] + more),
        may_hurry=may_hurry,
        first=plain[0] if plain else "None",
    )


def counting_gradients(meters: Meters, function: Function) -> Function:
    @functools.wraps(function)
    def outpace_meter(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == function.__name__:  # A tensor's method of the same name.
            caller = caller.f_back or caller
        _count_gradient(meters.own_ledger(), caller)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            meters.hide_from(error)
            raise

    return outpace_meter


def _count_gradient(ledger: Ledger, caller: FrameType) -> None:
    place, places = (caller.f_code.co_filename, caller.f_lineno), ledger.gradients
    if place not in places and len(places) < _MOST_PLACES:
        places[place] = stacks.above(caller), 0, 0, -1.0
    if place in places:
        (stack, count, updates, before), steps = places[place], ledger.numbers[STEPS]
        places[place] = stack, count + 1, updates + (steps != before), steps


def is_timed(method: FunctionType) -> bool:
    return method.__code__.co_name == "outpace_meter"
