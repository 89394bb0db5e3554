"""The local transport: worker processes on this machine, with the memory that they share."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import sys
import time
from itertools import pairwise
from typing import Any

from outpace.processes import serialization
from outpace.processes.reaper import Reaper
from outpace.processes.shared_memory import SharedFile
from outpace.processes.worker_process import WorkerProcess
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import Waiter
from outpace_worker.std_streams import open_closed_streams

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "LP_NUM_THREADS"),
)
_FLUSH_SECONDS = 0.001


def split_evenly(envs: int, workers: int) -> list[range]:
    """Divide the env instances among the workers as evenly as possible."""
    edges = [math.ceil(envs * i / workers) for i in range(workers + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def threads_each(workers: int, cores: int) -> int:
    """The threads for the libraries inside each worker. One core is left for the trainer."""
    return max(1, (cores - 1) // workers)


class WorkerGroup:
    def __init__(self, entry_point: str, python: str | None, threads: int) -> None:
        """Each worker runs `entry_point` (module:function), and its libraries get `threads`."""
        open_closed_streams()  # Or a worker's socket could get the number of a standard stream.
        self.python = python or sys.executable
        self.running: dict[Any, WorkerProcess] = {}  # By key, until they are disconnected.
        self._environment = _environment(python, threads)
        setup = {"path": None, "argv": sys.argv} if python else serialization.import_context()
        self._setup = protocol.pack_portably(setup | {"entry_point": entry_point})
        self._is_portable = os.name != "posix" or os.environ.get("OUTPACE_PORTABLE") == "1"
        self._owner_pid = os.getpid()
        self._unreaped: set[WorkerProcess] = set()
        self._selector = selectors.DefaultSelector()
        self.waiter = Waiter(self._selector.select)
        self.memory = SharedFile(self._is_portable)
        self._reaper = Reaper()

    def start(self, key: Any) -> WorkerProcess:
        process = WorkerProcess(
            self.python, self._environment, self._reaper, self._is_portable,
            [self.memory.descriptor],
        )  # fmt: skip
        self._unreaped.add(process)
        self.running[key] = process
        self._selector.register(process.socket, selectors.EVENT_READ, key)
        process.send(protocol.SETUP, self._setup)
        return process

    def wait(self, timeout: float) -> list[Any]:
        for process in self.running.values():
            if process.flush():
                timeout = min(timeout, _FLUSH_SECONDS)
        if not self.running:  # Windows cannot select on nothing.
            time.sleep(timeout)
            return []
        return [key.data for key, _ in self.waiter.wait(timeout)]

    def disconnect(self, process: WorkerProcess) -> None:
        del self.running[self._selector.unregister(process.socket).data]
        process.disconnect()

    def reap(self, process: WorkerProcess, is_hung: bool) -> tuple[int, str]:
        if is_hung:
            process.request_stack()
        self._reaper.end([process.tree], gracefully=not is_hung)
        self._unreaped.discard(process)
        return process.exit_status_and_stack()

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # A fork of the trainer is exiting.
            return
        for process in list(self.running.values()):
            self.disconnect(process)
        self._reaper.close()
        for process in self._unreaped:
            process.exit_status_and_stack()
        self._selector.close()
        self.memory.close()


def _environment(python: str | None, threads: int) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONUNBUFFERED"] = "1"  # Or a crash would lose the env's last output.
    for name in _THREAD_VARIABLES:
        limit = threads
        with contextlib.suppress(KeyError, ValueError):
            limit = max(1, min(threads, int(variables[name])))
        variables[name] = str(limit)
    if python:
        variables.pop("PYTHONHOME", None)
        # As activating its environment would, so that the simulator finds its own programs.
        variables["PATH"] = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
    return variables
