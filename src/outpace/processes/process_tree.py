"""Find and end every process that a worker started, even after the worker itself has crashed.

Each process inherits a tag in an environment variable. A simulator may be started with a new
environment, so on Linux the tag is also in RLIMIT_LOCKS, which the kernel does not use. On other
systems such a process is found only if it was among the descendants when they were last listed.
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
    tag: int
    worker: psutil.Process
    descendants: frozenset[psutil.Process] = field(default_factory=frozenset)

    def memory(self) -> int:
        total = 0
        for process in (self.worker, *self.descendants):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total


def tag_variable(tag: int) -> dict[str, str]:
    return {f"{_VARIABLE}{tag}": "1"}


def tag_resource_limit(process: psutil.Process, tag: int) -> None:
    with contextlib.suppress(AttributeError, psutil.Error, OSError, ValueError):
        process.rlimit(psutil.RLIMIT_LOCKS, (tag, process.rlimit(psutil.RLIMIT_LOCKS)[1]))


def update_descendants(trees: Iterable[ProcessTree]) -> None:
    children = defaultdict(list)
    # These objects are reused, and on Windows they remember `ppid`, which lists every process.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            children[process.ppid()].append(process)
    for tree in trees:
        found = set(filter(is_alive, (tree.worker, *tree.descendants)))
        unvisited = list(found)
        while unvisited:
            parent = unvisited.pop()
            own = {child for child in children[parent.pid] if _is_younger(child, parent)}
            unvisited += own - found
            found |= own
        tree.descendants = frozenset(found - {tree.worker})


def end(trees: list[ProcessTree], tags: Container[int], close_seconds: float) -> None:
    """End these disconnected workers, and every process that has one of the tags.

    The workers get `close_seconds` to close their envs first.
    """
    workers = [tree.worker for tree in trees]
    update_descendants(trees)
    if close_seconds and not _wait_until_gone(workers, _STEP_SECONDS):
        if os.name == "posix":  # On Windows, terminate is the same as kill.
            _apply(workers, psutil.Process.terminate)
        _wait_until_gone(workers, close_seconds)
    _apply(workers, psutil.Process.kill)
    remaining = {process for tree in trees for process in tree.descendants}
    for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        remaining = set(filter(is_alive, remaining)) | _tagged(tags)
        if not remaining:
            break
        _apply(remaining, stop)
        _wait_until_gone(remaining, _EXIT_SECONDS)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_younger(child: psutil.Process, parent: psutil.Process) -> bool:
    """Windows reuses ids, so a process older than its parent is not really its child."""
    try:
        return child.create_time() >= parent.create_time()
    except psutil.Error:  # It has just ended.
        return False


def _tagged(tags: Container[int]) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if is_alive(process) and any(tag in tags for tag in _tags_of(process)):
                found.add(process)
    return found


def _tags_of(process: psutil.Process) -> list[int]:
    tags = []
    with contextlib.suppress(AttributeError, psutil.Error, OSError):
        tags.append(process.rlimit(psutil.RLIMIT_LOCKS)[0])
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        names = (name for name in process.environ() if name.startswith(_VARIABLE))
        tags += [int(name.removeprefix(_VARIABLE)) for name in names]
    return tags


def _apply(processes: Iterable[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused.
            act(process)


def _wait_until_gone(processes: Iterable[psutil.Process], seconds: float) -> bool:
    for _ in range(round(seconds / _POLL_SECONDS)):
        if not (processes := list(filter(is_alive, processes))):
            return True
        time.sleep(_POLL_SECONDS)
    return False
