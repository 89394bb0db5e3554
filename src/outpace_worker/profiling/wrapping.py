"""Wrap a function in a meter, with no effect on what it does or on how it looks."""

from __future__ import annotations

import contextlib
import functools
import sys
from _thread import get_ident
from types import FrameType, FunctionType
from typing import Any

from . import stacks
from .ledger import STEPS, Ledger
from .meters import Function, Meters

_MOST_PLACES = 100
_STARRED = 0x4 | 0x8  # A code's flags for *args and **kwargs.


def timed(meters: Any, method: Function, section: int, is_counted: bool) -> Function:
    thread = get_ident

    # This may be pickled with its class, and run where there is no Outpace: it uses no globals.
    def outpace_meter(*args: Any, **kwargs: Any) -> Any:
        try:
            if meters is not None:
                ledger = meters.ledgers.get(thread())
                if ledger is None or ledger.section < section:
                    return meters.measure(method, section, is_counted, args, kwargs)
            return method(*args, **kwargs)
        except BaseException as error:
            if meters is not None:
                meters.hide_from(error)
            raise

    # The same for `step(self, action)`, at a third of the cost. Every wrapper pays it.
    def outpace_meter_of_two(env: Any, action: Any) -> Any:
        try:
            if meters is not None:
                ledger = meters.ledgers.get(thread())
                if ledger is None or ledger.section < section:
                    if is_counted and ledger and ledger.quick_kind is type(env):
                        return ledger.time_quick_step(method, env, action)
                    return meters.measure(method, section, is_counted, (env, action), {})
            return method(env, action)
        except BaseException as error:
            if meters is not None:
                meters.hide_from(error)
            raise

    names = _two_plain_parameters(method)
    if names:
        code = outpace_meter_of_two.__code__
        outpace_meter_of_two.__code__ = code.replace(co_varnames=names + code.co_varnames[2:])
        return _disguised(outpace_meter_of_two, method)
    return _disguised(outpace_meter, method)


def _two_plain_parameters(method: Any) -> tuple[str, ...]:
    code = getattr(method, "__code__", None)
    if code is None or not hasattr(code, "replace") or method.__defaults__:  # It is new in 3.8.
        return ()
    has_more = code.co_kwonlyargcount or code.co_posonlyargcount or code.co_flags & _STARRED
    return tuple(code.co_varnames[:2]) if code.co_argcount == 2 and not has_more else ()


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
    return method.__code__.co_name.startswith("outpace_meter")


def _disguised(meter: Any, method: Any) -> Function:
    home = getattr(method, "__globals__", meter.__globals__)
    disguised: Any = FunctionType(meter.__code__, home, closure=meter.__closure__)
    functools.update_wrapper(disguised, method)
    disguised.autograph_info__ = None  # Or tf.function would translate the meter's source.
    if "inspect" in sys.modules:  # For getfullargspec, which does not look through a wrapper.
        with contextlib.suppress(Exception):
            disguised.__signature__ = sys.modules["inspect"].signature(method)
    return disguised  # type: ignore[no-any-return]
