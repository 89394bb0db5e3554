"""Wrap a function so that it is measured, without changing its behaviour or its signature."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any

from . import stacks
from .counters import STEPS, ThreadCounters
from .timers import EnvTimer, Function

_MAX_GRADIENT_LINES = 100
_HAS_ARGS, _HAS_KWARGS = 0x4, 0x8  # Flags of a code object.
# The wrapper is generated with the method's own parameters, for two reasons: old libraries read
# `__code__` to detect an env's API, and *args is three times as slow. It uses no globals, because
# it may be pickled with its class and loaded where Outpace is not installed.
_WRAPPER = """
def make(_timer, _method, _section, _is_counted, _thread):
    def outpace_wrapper({parameters}):
        try:
            if _timer is not None:
                _counters = _timer.threads.get(_thread())
                if _counters is None or _counters.section < _section:
                    if {may_be_fast} and _counters and _counters.fast_class is {first}.__class__:
                        return _counters.time_fast_step(_method, {positional})
                    return _timer.call(
                        _method, _section, _is_counted, ({positional},), {{{keyword_items}}}
                    )
            return _method({positional}, {keywords})
        except BaseException as _error:
            if _timer is not None:
                _timer.hide_own_frames(_error)
            raise
    return outpace_wrapper
"""


def timed(timer: EnvTimer, method: Any, section: int, is_counted: bool) -> Function:
    """Return a wrapper that times `method` as `section`, and counts it as a step if asked."""
    # A compiled method has no code object to copy the parameters from.
    model = method if isinstance(method, FunctionType) else lambda *args, **kwargs: None
    namespace: dict[str, Any] = {}
    exec(compile(_wrapper_source(model.__code__, is_counted), __file__, "exec"), namespace)
    generated = namespace["make"](timer, method, section, is_counted, get_ident)
    wrapper: Any = FunctionType(
        generated.__code__, model.__globals__, None, model.__defaults__, generated.__closure__
    )
    wrapper.__kwdefaults__ = model.__kwdefaults__
    wrapper.autograph_info__ = None  # This stops tf.function from translating the wrapper.
    return functools.update_wrapper(wrapper, method)


def is_timed(method: FunctionType) -> bool:
    return method.__code__.co_name == "outpace_wrapper"


def _wrapper_source(code: CodeType, is_counted: bool) -> str:
    names = iter(code.co_varnames)
    positional = list(islice(names, code.co_argcount))
    keyword_only = list(islice(names, code.co_kwonlyargcount))
    args = [f"*{next(names)}"] if code.co_flags & _HAS_ARGS else []
    kwargs = [f"**{next(names)}"] if code.co_flags & _HAS_KWARGS else []
    separator = ["*"] if keyword_only and not args else []
    return _WRAPPER.format(
        parameters=", ".join(positional + args + separator + keyword_only + kwargs),
        positional=", ".join(positional + args),
        keywords=", ".join([f"{name}={name}" for name in keyword_only] + kwargs),
        keyword_items=", ".join([f"{name!r}: {name}" for name in keyword_only] + kwargs),
        may_be_fast=is_counted and len(positional) == 2 and not (keyword_only or args or kwargs),
        first=positional[0] if positional else "None",
    )


def counting_gradients(timer: EnvTimer, function: Function) -> Function:
    """Return a wrapper that counts each call as a gradient step of the calling line."""

    @functools.wraps(function)
    def outpace_wrapper(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == function.__name__:  # Tensor.backward calls autograd.backward.
            caller = caller.f_back or caller
        _count_gradient_step(timer.current_counters(), caller)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            timer.hide_own_frames(error)
            raise

    return outpace_wrapper


def _count_gradient_step(counters: ThreadCounters, caller: FrameType) -> None:
    """Gradient steps with no env step between them belong to one update."""
    line, lines = (caller.f_code.co_filename, caller.f_lineno), counters.gradients
    if line not in lines:
        if len(lines) >= _MAX_GRADIENT_LINES:
            return
        lines[line] = stacks.stack_from(caller), 0, 0, -1.0
    stack, calls, updates, previous_steps = lines[line]
    steps = counters.values[STEPS]
    if steps != previous_steps:
        updates += 1
    lines[line] = stack, calls + 1, updates, steps
