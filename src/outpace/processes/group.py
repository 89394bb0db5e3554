"""What a group of workers has in common: interpreter, shared memory, warden and one wait."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import shutil
import sys
import tempfile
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


def share_out(envs: int, workers: int) -> list[range]:
    edges = [math.ceil(envs * i / workers) for i in range(workers + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def threads_each(workers: int, cores: int) -> int:
    """For the libraries inside each worker. One core is the trainer's."""
    return max(1, (cores - 1) // workers)


class WorkerGroup:
    def __init__(self, job: str, python: str | None, threads: int) -> None:
        """`job` is the module:function that each worker runs, with `threads` for its libraries."""
        open_closed_streams()  # Or a worker would take its socket for one.
        self.python = python or sys.executable
        self._variables = _variables(python, threads)
        setup = {"path": None, "argv": sys.argv} if python else serialization.surroundings()
        self._setup = protocol.pack_portably(setup | {"job": job})
        is_portable = os.name != "posix" or os.environ.get("OUTPACE_PORTABLE") == "1"
        self._scratch = tempfile.mkdtemp(prefix="outpace-") if is_portable else None
        self._owner = os.getpid()
        self._processes: set[WorkerProcess] = set()
        self._heard: set[WorkerProcess] = set()  # Those that have not been dismissed.
        self._selector = selectors.DefaultSelector()
        self.waiter = Waiter(self._selector.select)
        self.memory = SharedFile(self._scratch)
        self._reaper = Reaper(self._scratch)

    def start(self, key: Any) -> WorkerProcess:
        """A new worker, whose messages `wait` announces under `key`."""
        process = WorkerProcess(
            self.python, self._variables, self._reaper, self._scratch, [self.memory.descriptor]
        )
        self._processes.add(process)
        self._heard.add(process)
        self._selector.register(process.socket, selectors.EVENT_READ, key)
        process.send(protocol.SETUP, self._setup)
        return process

    def wait(self, timeout: float) -> list[Any]:
        """The keys of the workers that have sent something, or hung up."""
        for process in self._heard:
            if process.flush():
                timeout = min(timeout, _FLUSH_SECONDS)
        if not self._heard:  # Windows cannot select on nothing.
            time.sleep(timeout)
            return []
        return [key.data for key, _ in self.waiter.wait(timeout)]

    def dismiss(self, process: WorkerProcess) -> None:
        self._heard.remove(process)
        self._selector.unregister(process.socket)
        process.hang_up()

    def reap(self, process: WorkerProcess, is_hung: bool) -> tuple[int, str]:
        """End a dismissed worker and all that it started. It blocks, on any thread."""
        if is_hung:
            process.ask_for_its_stack()
        self._reaper.end([process.family], patiently=not is_hung)
        self._processes.discard(process)
        return process.remains()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A fork of the trainer is tidying up after itself.
            return
        for process in list(self._heard):
            self.dismiss(process)
        self._reaper.close()
        for process in self._processes:
            process.remains()
        self._selector.close()
        self.memory.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _variables(python: str | None, threads: int) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONUNBUFFERED"] = "1"  # Or a crash would lose the env's last words.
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
