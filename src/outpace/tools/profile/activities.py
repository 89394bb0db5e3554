"""Find the activities on a stack, by looking up its frames in the table of libraries."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import NamedTuple

from outpace.tools.profile.sources import calls_within
from outpace.tools.profile.stacks import Location, Stack
from outpace_worker.profiler import libraries
from outpace_worker.profiler.lines import calls_at, is_standard


class Activity(NamedTuple):
    depth: int  # Of the frame in its stack.
    name: str
    is_guess: bool  # It comes from the name of a function that is not in the table.


def activities_in(stack: Stack, imported: frozenset[str] = frozenset()) -> list[Activity]:
    """Return the activities, outermost first. `imported` has the script's imported packages."""
    found = [
        Activity(depth, name, is_guess)
        for depth, frame in enumerate(stack)
        for name, is_guess in _by_function_name(frame.module, frame.file, frame.function)
    ]
    # A forked worker's stack still has its parent's frames above the worker's own.
    start = max((each.depth for each in found if each.name == libraries.SERVING), default=0)
    found = [each for each in found if each.depth >= start]
    if user_depths := [depth for depth, frame in enumerate(stack) if frame.is_user_code]:
        depth = user_depths[-1]
        if any(_calls_traced_update(stack[depth], inner.module) for inner in stack[depth:]):
            found.append(Activity(depth, libraries.LEARNING, False))
    if stack:  # Only the innermost frame can be calling compiled code.
        found += [Activity(len(stack), name, False) for name in _by_line(stack[-1], imported)]
    return found


def has_activity(stack: Stack, *names: str, imported: frozenset[str] = frozenset()) -> bool:
    return any(activity.name in names for activity in activities_in(stack, imported))


@lru_cache(maxsize=65536)
def _by_function_name(module: str, file: str, function: str) -> list[tuple[str, bool]]:
    known = libraries.libraries_of(module)
    is_guess = not known and not is_standard(file)
    tables = [libraries.OWN_FUNCTIONS] if is_guess else [library.functions for library in known]
    return [
        (activity, is_guess)
        for table in tables
        for activity, pattern in table.items()
        if re.fullmatch(pattern, function)
    ]


@lru_cache(maxsize=65536)
def _by_line(frame: Location, imported: frozenset[str]) -> list[str]:
    calls = calls_at(frame.file, frame.line)
    return [
        activity
        for library in libraries.LIBRARIES
        if library.modules in imported or library.modules in sys.stdlib_module_names
        for activity, pattern in library.calls.items()
        if any(re.fullmatch(pattern, call) for call in calls)
    ]


@lru_cache(maxsize=4096)
def _calls_traced_update(frame: Location, inner_module: str) -> bool:
    """A traced function has no Python frames, so look for gradient calls in its source."""
    return any(
        re.fullmatch(library.traced_gradients, inner_call.split(".")[-1])
        for library in libraries.libraries_of(inner_module)
        if library.traced_gradients
        for call in calls_at(frame.file, frame.line)
        for inner_call in calls_within(frame.file, call.split(".")[-1])
    )
