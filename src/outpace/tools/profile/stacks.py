"""A sampled stack, as the analysis uses it."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from outpace_worker.profiler.libraries import libraries_of
from outpace_worker.profiler.lines import is_installed, is_standard
from outpace_worker.profiler.stacks import PROBE_FOLDER, RawStack

_MAX_DEPTH = 150


class Location(NamedTuple):
    """One frame of a stack."""

    module: str
    file: str
    function: str
    line: int

    @property
    def is_user_code(self) -> bool:
        return is_user_code(self.module, self.file)


Stack = tuple[Location, ...]  # The outermost frame comes first.

# This frame ends a stack that was sampled in the probe's wrapper, between the script and its env.
WRAPPER = Location("", "", "the profiler's wrapper", 0)


@lru_cache(maxsize=2048)
def parse_stack(raw: RawStack, keep_wrapper: bool = False) -> Stack:
    """Reverse a stack and drop the probe's frames. The probe leaves this work to save time."""
    stack = tuple(
        Location(module, file, function, line or 0)
        for module, file, function, line in reversed(raw)
        if not file.startswith(PROBE_FOLDER)
    )[:_MAX_DEPTH]
    _, innermost_file, _, _ = raw[0]
    return (*stack, WRAPPER) if keep_wrapper and innermost_file.startswith(PROBE_FOLDER) else stack


@lru_cache(maxsize=4096)
def is_user_code(module: str, file: str) -> bool:
    return not (is_installed(file) or is_standard(file) or libraries_of(module))
