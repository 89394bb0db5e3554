"""A thread's stack as plain data, and what can be read there of the network that is running."""

from __future__ import annotations

import dis
import os
import re
from itertools import accumulate, chain, repeat, takewhile, tee
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, Iterable, Iterator, List, Optional, Tuple

from .libraries import covering

Site = Tuple[str, str, str, int]  # Module, file, function and line.
Stack = Tuple[Site, ...]  # The outermost first.
# Rows in the batch, device, parameters, whether it sees images, and epochs if the call names them.
Forward = Optional[Tuple[int, str, int, bool, int]]

OWN_FILES = os.path.dirname(__file__)
METER = "", "", "the profiler's meter", 0  # It ends a stack that is between a script and its env.
_DEEPEST, _MOST_SITES = 150, 20_000
_ARRAYS = ("Tensor", "EagerTensor", "ndarray")  # To touch a tracer's stand-ins would change them.


Glimpse = List[Tuple[FrameType, int]]  # Frames with their offsets, the innermost first.

# Sites by code and offset, since a line number is slow to work out. Each holds its code, so that
# the id stays its own, and says whether it is a forward pass.
_sites: dict[tuple[int, int], tuple[Site | None, bool, CodeType]] = {}


def walk(innermost: Iterable[Any]) -> Iterator[tuple[FrameType, int]]:
    """From the one frame that is given, outwards. It runs no Python code."""
    frames, same = tee(takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr)))
    return zip(frames, map(attrgetter("f_lasti"), same))


def above(frame: FrameType) -> Stack:
    return read(list(walk([frame])))[0]


def read(frames: Glimpse, reads_forward: bool = False) -> tuple[Stack, Forward]:
    stack, outermost_pass = [], None
    for frame, offset in frames[: -_DEEPEST - 1 : -1]:
        site, is_pass, _ = _sites.get((id(frame.f_code), offset)) or _new_site(frame, offset)
        if site:
            stack.append(site)
        if is_pass and not outermost_pass:
            outermost_pass = frame
    return tuple(stack), _forward(outermost_pass) if outermost_pass and reads_forward else None


def _new_site(frame: FrameType, offset: int) -> tuple[Site | None, bool, CodeType]:
    if len(_sites) > _MOST_SITES:
        _sites.clear()
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    line = frame.f_lineno
    if frame.f_lasti != offset:  # It has moved on since the glimpse.
        lines = [each for start, each in dis.findlinestarts(code) if each and start <= offset]
        line = lines[-1] if lines else 0
    site = module, code.co_filename, code.co_name, line or code.co_firstlineno
    is_ours, is_pass = code.co_filename.startswith(OWN_FILES), _inputs_of(module, code.co_name)
    known = _sites[id(code), offset] = None if is_ours else site, bool(is_pass), code
    return known


def bytes_in(value: Any, depth: int = 3) -> int:
    parts = _parts(value) if depth else ()
    return sum(bytes_in(part, depth - 1) for part in parts) or int(getattr(value, "nbytes", 0))


def _inputs_of(module: str, function: str) -> tuple[str, ...]:
    return next(
        (inputs for names, inputs in _forwards(module) if re.fullmatch(names, function)), ()
    )


def _forwards(module: str) -> list[tuple[str, tuple[str, ...]]]:
    return [library.forward for library in covering(module) if library.forward]


def _forward(frame: FrameType) -> Forward:
    try:
        variables = frame.f_locals
        names = _inputs_of(frame.f_globals["__name__"], frame.f_code.co_name)
        arrays = _arrays([variables.get(name) for name in names])
        shape = max((tuple(array.shape) for array in arrays), key=len)
        is_torch = type(arrays[0]).__name__ == "Tensor"
        return (
            int(shape[0]) if len(shape) not in (0, 1, 3) or _is_sequence(shape) else 1,
            arrays[0].device.type if is_torch else "",
            _parameters(variables["self"]) if is_torch else 0,
            len(shape) > 2 and not _is_sequence(shape),
            int(variables.get("epochs") or 0),
        )
    except Exception:  # It is someone else's object, in the middle of a call.
        return None


def _is_sequence(shape: tuple[int, ...]) -> bool:
    """Three axes may also be one image, which has two long ones and few channels."""
    least, middle = sorted(shape)[:2] if len(shape) == 3 else (0, 0)
    return len(shape) == 3 and not (least <= 4 and middle >= 32)


def _arrays(value: Any, depth: int = 4) -> list[Any]:
    if type(value).__name__ in _ARRAYS:
        return [value]
    return [found for part in _parts(value)[:8] if depth for found in _arrays(part, depth - 1)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    return list(value) if isinstance(value, (list, tuple)) else []


_sizes: dict[int, int] = {}


def _parameters(network: Any) -> int:
    if id(network) not in _sizes:
        if len(_sizes) > 1000:
            _sizes.clear()
        weights = [each for each in network.parameters() if type(each).__name__ == "Parameter"]
        _sizes[id(network)] = sum(each.shape.numel() for each in weights)
    return _sizes[id(network)]
