"""End workers and their simulators. A small helper process does so if the trainer is killed."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import subprocess
import threading
from typing import Any

import psutil

from outpace.processes import process_tree
from outpace.processes.process_tree import ProcessTree
from outpace.utils.python_command import python_command

_UPDATE_SECONDS = 2.0
_CLOSE_SECONDS = 8.0  # For envs to close.
_ORPHANS_CLOSE_SECONDS = 3.0  # Whoever kills a trainer is in a hurry.
_TAGS = 1 << 24  # Each reaper has this many, starting from a random 62-bit number.
# Popen's options for a process that Ctrl-C must not reach, since the trainer handles that.
DETACHED: dict[str, Any] = (
    {"start_new_session": True}
    if os.name == "posix"
    else {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
)


class Reaper:
    """The trainer's side. A thread lists the process trees, and sends them to the helper."""

    def __init__(self) -> None:
        self._first_tag = (1 << 62) + secrets.randbits(37) * _TAGS
        self._trees: set[ProcessTree] = set()
        self._tags_used = 0
        self._process = self._start()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        threading.Thread(
            target=self._keep_updating, name="outpace-process-trees", daemon=True
        ).start()

    def new_tag(self) -> int:
        self._tags_used += 1
        return self._first_tag + self._tags_used

    def watch(self, tag: int, pid: int) -> ProcessTree:
        tree = ProcessTree(tag, psutil.Process(pid))
        process_tree.tag_resource_limit(tree.worker, tag)
        self._trees.add(tree)
        self._send_trees()
        return tree

    def end(self, trees: list[ProcessTree], gracefully: bool = True) -> None:
        process_tree.end(trees, {t.tag for t in trees}, _CLOSE_SECONDS if gracefully else 0)
        self._trees.difference_update(trees)

    def close(self) -> None:
        self._closing.set()
        try:
            self.end(list(self._trees))
        except BaseException:  # Interrupted: closing the pipe makes the helper take over.
            self._close_pipe()
            raise
        with self._lock:
            self._process.kill()
            self._process.wait()
            self._close_pipe()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            python_command(f"{__name__}:main", os.getpid(), self._first_tag),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            **DETACHED,
        )

    def _keep_updating(self) -> None:
        while not self._closing.wait(_UPDATE_SECONDS):
            process_tree.update_descendants(list(self._trees))
            self._send_trees()

    def _send_trees(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # A dead helper is restarted next time.
            if self._closing.is_set():
                return
            if self._process.poll() is not None:
                self._close_pipe()
                self._process = self._start()
            pids = [[p.pid for p in (t.worker, *t.descendants)] for t in list(self._trees)]
            assert self._process.stdin is not None
            self._process.stdin.write(json.dumps(pids).encode() + b"\n")

    def _close_pipe(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()


def main(trainer_pid: str, first_tag: str) -> None:
    """The helper process. Each line of its input lists the trees' ids, with the worker first."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # Meant for the whole job.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    trees: list[ProcessTree] = []

    def read() -> None:
        with open(0, "rb", closefd=False) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # The last line may be incomplete.
                    found = [_processes(pids) for pids in json.loads(line)]
                    trees[:] = [ProcessTree(0, t[0], frozenset(t[1:])) for t in found if t]

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    trainer = _processes([int(trainer_pid)])
    # The pipe alone would not do: anything that the trainer forked holds it open.
    while reader.is_alive() and any(map(process_tree.is_alive, trainer)):
        reader.join(1.0)
    reader.join(0.1)
    tags = range(int(first_tag), int(first_tag) + _TAGS)
    process_tree.end(list(trees), tags, _ORPHANS_CLOSE_SECONDS)
    os._exit(0)  # The reader may still hold the input's lock.


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found
