"""Look a stack's frames up in the table of libraries."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import NamedTuple

from outpace.tools.profile.samples import Sight
from outpace.tools.profile.sources import calls_within
from outpace_worker.profiler import counters, libraries
from outpace_worker.profiler.lines import calls_at, is_installed, is_standard, text_of
from outpace_worker.profiler.stacks import Site, Stack

_SETTING_UP = re.compile(r"_*(init|make|load|build|setup|create|connect|reset)(_.*)?")


class Mark(NamedTuple):
    depth: int
    activity: str
    is_guess: bool  # From the name of a function that the table does not know.


def marks_of(stack: Stack, imported: frozenset[str]) -> list[Mark]:
    """The outermost first."""
    found = [
        Mark(depth, activity, is_guess)
        for depth, site in enumerate(stack)
        for activity, is_guess in _by_name(*site[:3])
    ]
    # A forked worker has its parent's frames above its own.
    start = max((mark.depth for mark in found if mark.activity == libraries.SERVING), default=0)
    found = [mark for mark in found if mark.depth >= start]
    own = [depth for depth, site in enumerate(stack) if is_own(*site[:2])]
    if own and any(_runs_a_traced_update(stack[own[-1]], site[0]) for site in stack[own[-1] :]):
        found.append(Mark(own[-1], libraries.LEARNING, False))
    if stack:  # Only the innermost frame can be inside compiled code.
        found += [Mark(len(stack), each, False) for each in _by_line(stack[-1], imported)]
    return found


def is_getting_ready(sight: Sight) -> bool:
    known = {mark.activity for mark in marks_of(sight.stack, frozenset())}
    return (
        sight.section == counters.RESET
        or not known.isdisjoint((libraries.IMPORTING, libraries.STARTING))
        or any(_SETTING_UP.fullmatch(site[2]) for site in sight.stack)
    )


def is_paced(site: Site) -> bool:
    return bool(re.fullmatch(libraries.PACING_WORDS, f"{site[2]} {text_of(site[1], site[3])}"))


@lru_cache(maxsize=4096)
def is_own(module: str, file: str) -> bool:
    """Whether this is the user's code, and not a library's."""
    return not (is_installed(file) or is_standard(file) or libraries.covering(module))


@lru_cache(maxsize=65536)
def _by_name(module: str, file: str, function: str) -> list[tuple[str, bool]]:
    known = libraries.covering(module)
    is_guess = not known and not is_standard(file)
    tables = [libraries.OWN_FUNCTIONS] if is_guess else [library.functions for library in known]
    return [
        (activity, is_guess)
        for table in tables
        for activity, names in table.items()
        if re.fullmatch(names, function)
    ]


@lru_cache(maxsize=65536)
def _by_line(site: Site, imported: frozenset[str]) -> list[str]:
    calls = calls_at(site[1], site[3])
    return [
        activity
        for library in libraries.LIBRARIES
        if library.modules in imported or library.modules in sys.stdlib_module_names
        for activity, names in library.calls.items()
        if any(re.fullmatch(names, call) for call in calls)
    ]


@lru_cache(maxsize=4096)
def _runs_a_traced_update(site: Site, callee: str) -> bool:
    """A traced function has no frames of its own, so its source must tell."""
    patterns = [
        each.traced_gradients for each in libraries.covering(callee) if each.traced_gradients
    ]
    return any(
        re.fullmatch(pattern, inner.split(".")[-1])
        for pattern in patterns
        for call in calls_at(site[1], site[3])
        for inner in calls_within(site[1], call.split(".")[-1])
    )
