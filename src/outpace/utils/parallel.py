"""Share work between threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import TypeVar

Result = TypeVar("Result")


def in_parallel(threads: Executor, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The calling thread runs the first job itself."""
    others = [threads.submit(job) for job in jobs[1:]]
    return [jobs[0](), *(job.result() for job in others)]


def split(count: int, parts: int) -> list[slice]:
    """Cut `range(count)` into nearly equal parts."""
    return [slice(*pair) for pair in pairwise(count * k // parts for k in range(parts + 1))]
