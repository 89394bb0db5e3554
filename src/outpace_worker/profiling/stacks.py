"""A thread's stack as plain data."""

from __future__ import annotations

import dis
import os
from itertools import accumulate, chain, repeat, takewhile, tee
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, Iterable, Iterator, List, Tuple

from .networks import is_telling

Site = Tuple[str, str, str, int]  # Module, file, function and line.
Stack = Tuple[Site, ...]  # The outermost first.
Glimpse = List[Tuple[FrameType, int]]  # Frames with their offsets, the innermost first.

OWN_FILES = os.path.dirname(__file__)
METER = "", "", "the profiler's meter", 0  # It ends a stack that is between a script and its env.
_DEEPEST, _MOST_SITES = 150, 20_000

# Sites by code and offset, since a line number is slow to work out. Each holds its code, so that
# the id stays its own, and says whether its frame tells of a network.
_sites: dict[tuple[int, int], tuple[Site | None, bool, CodeType]] = {}


def walk(innermost: Iterable[Any]) -> Iterator[tuple[FrameType, int]]:
    """From the one frame that is given, outwards. It runs no Python code."""
    frames, same = tee(takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr)))
    return zip(frames, map(attrgetter("f_lasti"), same))


def above(frame: FrameType) -> Stack:
    return read(list(walk([frame])))[0]


def read(frames: Glimpse) -> tuple[Stack, list[FrameType]]:
    """With the frames that tell of a network."""
    stack, telling = [], []
    for frame, offset in frames[: -_DEEPEST - 1 : -1]:
        site, tells, _ = _sites.get((id(frame.f_code), offset)) or _new_site(frame, offset)
        if site:
            stack.append(site)
        if tells:
            telling.append(frame)
    return tuple(stack), telling


def _new_site(frame: FrameType, offset: int) -> tuple[Site | None, bool, CodeType]:
    if len(_sites) > _MOST_SITES:
        _sites.clear()
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    line = frame.f_lineno
    if frame.f_lasti != offset:  # It has moved on since the glimpse.
        lines = [each for start, each in dis.findlinestarts(code) if each and start <= offset]
        line = lines[-1] if lines else 0
    site = module, code.co_filename, code.co_name, line or code.co_firstlineno
    is_ours, tells = code.co_filename.startswith(OWN_FILES), is_telling(module, code.co_name)
    known = _sites[id(code), offset] = None if is_ours else site, tells, code
    return known
