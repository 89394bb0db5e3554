"""Time and count an env's methods, and count gradient steps, with no effect on what they do."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from _thread import get_ident
from time import perf_counter
from types import FrameType, FunctionType
from typing import Any, Callable

from . import libraries, stacks
from .ledger import CALLS, STEP, STEP_BYTES, STEPS, Ledger

Function = Callable[..., Any]
Count = Callable[[Any, Any], int]  # From an env and its step's result, the decisions made.

_MOST_CLASSES, _MOST_PLACES = 1000, 100
_FLAGS = "bool", "bool_"
_STARRED = 0x4 | 0x8  # A code's flags for *args and **kwargs.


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
        self._counts[kind] = _decisions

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
            self._counts[kind] = _count_for(kind)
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
            self._counts[kind] = _decisions if is_env else None
            if is_env and is_innermost:
                _backdate(ledger, began, args[0], result)
        return result


def is_named_as(kind: type, pattern: str) -> bool:
    return any(re.fullmatch(pattern, base.__name__) for base in kind.__mro__)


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


def _count_for(kind: type) -> Count:
    known = [each for base in kind.__mro__ for each in libraries.covering(str(base.__module__))]
    own = next((library.decisions for library in known if library.decisions), None)

    def count(env: Any, result: Any) -> int:
        try:
            return own(env) if own else 1
        except Exception:  # Another version of the library.
            return 1

    return count if own else _decisions


def _decisions(env: Any, result: Any) -> int:
    """A vector env, or one with many agents, has a reward and an ending for each decision."""
    try:
        if type(result) is list and all(isinstance(each, (tuple, list)) for each in result):
            is_transposed = len({len(each) for each in result}) == 1 and len(result[0]) in (4, 5)
            if is_transposed and isinstance(result[0][-1], dict):
                return len(result)
        if not isinstance(result, (tuple, list)) or type(result[2]) is bool:
            return 1
        rewards, endings = result[1], result[2]
        if not getattr(endings, "ndim", 1) or not hasattr(rewards, "__len__"):
            return 1
        return len(rewards) if isinstance(rewards, dict) or len(rewards) == len(endings) else 1
    except Exception:
        return 1


def _backdate(ledger: Ledger, began: float, env: Any, result: Any) -> None:
    if not ledger.has_stepped:
        ledger.begin(began)
    ledger.close(STEP, max(began, ledger.since), perf_counter())
    ledger.count(id(env), _decisions(env, result))
    _note_caller(ledger, result)


def _note_caller(ledger: Ledger, result: Any) -> None:
    ledger.callers.add(stacks.above(sys._getframe()))
    with contextlib.suppress(Exception):
        ledger.numbers[STEP_BYTES] = stacks.bytes_in(result)
