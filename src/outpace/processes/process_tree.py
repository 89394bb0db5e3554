"""Find and end all that a worker started, whatever session it moved to and whoever adopted it.

Each inherits a mark: in its environment, and on Linux in a resource limit that no kernel has used
since 2.4, which survives a new environment. Elsewhere, noting the worker's descendants from time
to time makes up for that.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import psutil

_STEP_SECONDS = 1.0  # For a worker to finish the step that it is in.
_EXIT_SECONDS = 1.0  # For a simulator to act on SIGTERM.
_POLL_SECONDS = 0.005
_VARIABLE = "OUTPACE_MARK_"


@dataclass(eq=False)
class ProcessTree:
    mark: int
    worker: psutil.Process
    noted: frozenset[psutil.Process] = field(default_factory=frozenset)

    def memory(self) -> int:
        total = 0
        for process in (self.worker, *self.noted):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total


def marking_variable(mark: int) -> dict[str, str]:
    return {f"{_VARIABLE}{mark}": "1"}


def mark_limit(process: psutil.Process, mark: int) -> None:
    with contextlib.suppress(AttributeError, psutil.Error, OSError, ValueError):
        process.rlimit(psutil.RLIMIT_LOCKS, (mark, process.rlimit(psutil.RLIMIT_LOCKS)[1]))


def note_descendants(families: Iterable[ProcessTree]) -> None:
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    for family in families:
        found = set(filter(is_alive, (family.worker, *family.noted)))
        unvisited = list(found)
        while unvisited:
            parent = unvisited.pop()
            # A child is younger than its parent. On Windows, an older one had another of this id.
            young = {c for c in children[parent.pid] if c.create_time() >= parent.create_time()}
            unvisited += young - found
            found |= young
        family.noted = frozenset(found - {family.worker})


def end(families: list[ProcessTree], marks: Container[int], close_seconds: float) -> None:
    """End these workers, whose sockets have closed, and all that carries one of the marks.

    They get `close_seconds` to close their envs first.
    """
    workers = [family.worker for family in families]
    note_descendants(families)
    if close_seconds and not _gone(workers, _STEP_SECONDS):
        if os.name == "posix":  # On Windows it would be no gentler than what follows.
            _to_each(workers, psutil.Process.terminate)
        _gone(workers, close_seconds)
    _to_each(workers, psutil.Process.kill)
    left = {process for family in families for process in family.noted}
    for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        left = set(filter(is_alive, left)) | _marked(marks)
        if not left:
            break
        _to_each(left, stop)
        _gone(left, _EXIT_SECONDS)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _marked(marks: Container[int]) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if is_alive(process) and any(mark in marks for mark in _marks_of(process)):
                found.add(process)
    return found


def _marks_of(process: psutil.Process) -> list[int]:
    marks = []
    with contextlib.suppress(AttributeError, psutil.Error, OSError):
        marks.append(process.rlimit(psutil.RLIMIT_LOCKS)[0])
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        names = (name for name in process.environ() if name.startswith(_VARIABLE))
        marks += [int(name.removeprefix(_VARIABLE)) for name in names]
    return marks


def _to_each(processes: Iterable[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been given anew.
            act(process)


def _gone(processes: Iterable[psutil.Process], seconds: float) -> bool:
    for _ in range(round(seconds / _POLL_SECONDS)):
        if not (processes := list(filter(is_alive, processes))):
            return True
        time.sleep(_POLL_SECONDS)
    return False
