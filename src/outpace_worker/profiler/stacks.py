"""Read a thread's stack as plain tuples."""

from __future__ import annotations

import os
from itertools import accumulate, chain, repeat, takewhile, tee
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Iterable, Iterator, Tuple

RawFrame = Tuple[str, str, str, int]  # The module, file, function and line.
RawStack = Tuple[RawFrame, ...]  # The innermost frame comes first.

PROBE_FOLDER = os.path.dirname(os.path.realpath(__file__))
_GLOBALS, _MODULE = attrgetter("f_globals"), methodcaller("get", "__name__")
_FIELDS = attrgetter("f_code.co_filename"), attrgetter("f_code.co_name"), attrgetter("f_lineno")


def walk(innermost: Iterable[Any]) -> Iterator[tuple[FrameType, RawFrame]]:
    """Iterate outwards from the single frame that `innermost` yields.

    Only compiled iterators are used, so the GIL is held throughout. With a Python loop the script
    could run on half-way, which would slow it down and give a stack that never existed.
    """
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    frames, for_module, *for_fields = tee(outwards, 5)
    modules = map(str, map(_MODULE, map(_GLOBALS, for_module)))
    return zip(frames, zip(modules, *map(map, _FIELDS, for_fields)))


def stack_from(frame: FrameType) -> RawStack:
    return tuple(raw for _, raw in walk([frame]))
