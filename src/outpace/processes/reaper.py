"""A small process that outlives the trainer by a moment, and ends what the trainer could not."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from typing import Any

import psutil

from outpace.processes import process_tree
from outpace.processes.process_tree import ProcessTree

_LOOK_SECONDS = 2.0
_CLOSE_SECONDS = 8.0  # For envs to close.
_ORPHANS_CLOSE_SECONDS = 3.0  # Whoever kills a trainer is in a hurry.
_MARKS = 1 << 24  # Each warden has this many, from a random place among 62 bits.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from outpace.processes.reaper import stand_by; stand_by(*sys.argv[2:])"
)
# Out of the terminal's reach: Ctrl-C is the trainer's to act on, and must not hit a simulator.
DETACHED: dict[str, Any] = (
    {"start_new_session": True}
    if os.name == "posix"
    else {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
)


class Reaper:
    """The trainer's side. A thread keeps the families up to date, here and in the process."""

    def __init__(self, scratch: str | None) -> None:
        self._first_mark = (1 << 62) + secrets.randbits(37) * _MARKS
        self._scratch = scratch or ""
        self._families: set[ProcessTree] = set()
        self._made = 0
        self._process = self._start()
        self._telling = threading.Lock()
        self._closing = threading.Event()
        threading.Thread(target=self._keep_looking, name="outpace-warden", daemon=True).start()

    def new_mark(self) -> int:
        self._made += 1
        return self._first_mark + self._made

    def watch(self, mark: int, pid: int) -> ProcessTree:
        watched = ProcessTree(mark, psutil.Process(pid))
        process_tree.mark_limit(watched.worker, mark)
        self._families.add(watched)
        self._tell()
        return watched

    def end(self, families: list[ProcessTree], patiently: bool = True) -> None:
        process_tree.end(families, {f.mark for f in families}, _CLOSE_SECONDS if patiently else 0)
        self._families.difference_update(families)

    def close(self) -> None:
        self._closing.set()
        try:
            self.end(list(self._families))
        except BaseException:  # Interrupted: the end of its input tells the process to take over.
            self._hang_up()
            raise
        with self._telling:
            self._process.kill()
            self._process.wait()
            self._hang_up()

    def _start(self) -> subprocess.Popen[bytes]:
        path = json.dumps([str(entry) for entry in sys.path])
        args = path, str(os.getpid()), str(self._first_mark), self._scratch
        return subprocess.Popen(
            [sys.executable, "-c", _START, *args],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            **DETACHED,
        )

    def _keep_looking(self) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            process_tree.note_descendants(list(self._families))
            self._tell()

    def _tell(self) -> None:
        with self._telling, contextlib.suppress(OSError):  # If it has just died, next time.
            if self._closing.is_set():
                return
            if self._process.poll() is not None:
                self._hang_up()
                self._process = self._start()
            pids = [[p.pid for p in (f.worker, *f.noted)] for f in list(self._families)]
            assert self._process.stdin is not None
            self._process.stdin.write(json.dumps(pids).encode() + b"\n")

    def _hang_up(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()


def stand_by(trainer_pid: str, first_mark: str, scratch: str) -> None:
    """The process. Each line of its input lists the families, the worker first in each."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # Meant for the whole job.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    families: list[ProcessTree] = []

    def read() -> None:
        with open(0, "rb", closefd=False) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # The last may be torn.
                    found = [_processes(pids) for pids in json.loads(line)]
                    families[:] = [ProcessTree(0, f[0], frozenset(f[1:])) for f in found if f]

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    trainer = _processes([int(trainer_pid)])
    # The pipe alone would not do: anything that the trainer forked holds it open.
    while reader.is_alive() and any(map(process_tree.is_alive, trainer)):
        reader.join(1.0)
    reader.join(0.1)
    marks = range(int(first_mark), int(first_mark) + _MARKS)
    process_tree.end(list(families), marks, _ORPHANS_CLOSE_SECONDS)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # The reader may still hold the input's lock.


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found
