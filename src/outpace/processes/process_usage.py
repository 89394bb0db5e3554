"""The memory, child processes and sockets of a process that runs an env."""

from __future__ import annotations

import contextlib
from typing import Any

import psutil


class ProcessUsage:
    """With no `pid`, it counts only what this process gains from now on."""

    def __init__(self, pid: int | None = None, own_port: int | None = None) -> None:
        self._root = psutil.Process(pid)
        self._own_port = own_port  # The trainer's end of a worker's TCP connection.
        self._old_children: set[psutil.Process] = set()
        self._old_sockets: set[Any] = set()
        self._old_bytes = 0
        if pid is None:
            self._old_children = set(self.children())
            self._old_sockets, self._old_bytes = self._sockets(), self.bytes()

    def children(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            found = self._root.children(recursive=True)
            return [child for child in found if child not in self._old_children]
        return []

    def bytes(self) -> int:
        """Not counting libraries, which a second process would share."""
        total = 0
        for process in (self._root, *self.children()):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return max(0, total - self._old_bytes)

    def children_cpu_seconds(self) -> float:
        total = 0.0
        for process in self.children():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def is_connected(self) -> bool:
        return bool(self._sockets() - self._old_sockets)

    def _sockets(self) -> set[Any]:
        found = set()
        for process in (self._root, *self.children()):
            with contextlib.suppress(psutil.Error, OSError):
                for socket in process.net_connections("inet"):
                    if not (socket.raddr and socket.raddr.port == self._own_port):
                        found.add((socket.laddr, socket.raddr))
        return found
