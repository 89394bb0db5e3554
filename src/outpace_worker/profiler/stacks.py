"""A thread's stack as plain data."""

from __future__ import annotations

import os
from itertools import accumulate, chain, repeat, takewhile, tee
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Iterable, Iterator, Tuple

Site = Tuple[str, str, str, int]  # Module, file, function and line.
Stack = Tuple[Site, ...]  # The outermost first, once it has been tidied.

OWN_FILES = os.path.dirname(os.path.realpath(__file__))
METER = "", "", "the profiler's meter", 0  # It ends a stack that is between a script and its env.
_DEEPEST = 150
_GLOBALS, _MODULE = attrgetter("f_globals"), methodcaller("get", "__name__")
_PARTS = attrgetter("f_code.co_filename"), attrgetter("f_code.co_name"), attrgetter("f_lineno")


def walk(innermost: Iterable[Any]) -> Iterator[tuple[FrameType, Site]]:
    """From the one frame that is given, outwards.

    It is made of compiled iterators. In Python code the script could take the GIL back half-way,
    which costs it time, and a torn stack would teach a wrong way to the env's step.
    """
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    frames, for_module, *others = tee(outwards, 5)
    modules = map(str, map(_MODULE, map(_GLOBALS, for_module)))
    return zip(frames, zip(modules, *map(map, _PARTS, others)))


def above(frame: FrameType) -> Stack:
    return tuple(site for _, site in walk([frame]))


def tidied(walked: Stack, marks_the_meter: bool = False) -> Stack:
    """The outermost first, and without the probe's frames. The reader does this, not the probe."""
    theirs = [site for site in reversed(walked) if not site[1].startswith(OWN_FILES)]
    stack = tuple((*site[:3], site[3] or 0) for site in theirs[:_DEEPEST])
    return (*stack, METER) if marks_the_meter and walked[0][1].startswith(OWN_FILES) else stack
