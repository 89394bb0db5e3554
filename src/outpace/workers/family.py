"""Find and end all that a worker started, whatever session it moved to and whoever adopted it.

Two nets catch them. Each inherits a mark in its environment; and in case it drops that, the
worker's descendants are noted from time to time.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import psutil

_STEP_SECONDS = 1.0  # For a worker to finish the step that it is in.
_CLOSE_SECONDS = 8.0  # For its envs to close.
_EXIT_SECONDS = 1.0  # For a simulator to act on SIGTERM.
_POLL_SECONDS = 0.005


@dataclass(eq=False)
class Family:
    mark: str  # The name of an environment variable.
    worker: psutil.Process
    noted: frozenset[psutil.Process] = field(default_factory=frozenset)

    def memory(self) -> int:
        total = 0
        for process in (self.worker, *self.noted):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total


def note_descendants(families: Iterable[Family]) -> None:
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


def end(families: list[Family], marks: str | None = None, patiently: bool = True) -> None:
    """Give workers whose socket has closed the time to close their envs, then end what is left.

    With `marks`, also whatever carries a mark that begins so.
    """
    workers = [family.worker for family in families]
    note_descendants(families)
    if patiently and not _gone(workers, _STEP_SECONDS):
        if os.name == "posix":  # On Windows it would be no gentler than what follows.
            _to_each(workers, psutil.Process.terminate)
        _gone(workers, _CLOSE_SECONDS)
    _to_each(workers, psutil.Process.kill)
    prefixes = (marks,) if marks else tuple(family.mark for family in families)
    left = {process for family in families for process in family.noted}
    for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        left = set(filter(is_alive, left)) | _marked(prefixes)
        if not left:
            break
        _to_each(left, stop)
        _gone(left, _EXIT_SECONDS)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _marked(prefixes: tuple[str, ...]) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if any(name.startswith(prefixes) for name in process.environ()):
                found.add(process)
    return found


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
