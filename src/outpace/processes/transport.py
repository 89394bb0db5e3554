"""How a supervisor reaches its worker processes: on this machine, or through Ray."""

from __future__ import annotations

from typing import Any, Protocol

from outpace_worker.ipc.protocol import Message


class Process(Protocol):
    """One worker process. No method blocks."""

    @property
    def status(self) -> int | None:
        """The exit status, which is negative for a signal. None while the process runs."""

    def send(self, kind: int, payload: bytes = b"") -> None: ...

    def receive(self) -> list[Message] | None:
        """Return the messages that have arrived, or None if the connection has closed."""


class Transport(Protocol):
    def start(self, key: Any) -> Process:
        """Start a process. `wait` returns `key` when the process has something to receive."""

    def wait(self, timeout: float) -> list[Any]: ...

    def disconnect(self, process: Any) -> None:
        """Stop listening to a process, and ask it to exit."""

    def reap(self, process: Any, is_hung: bool) -> tuple[int, str]:
        """End a disconnected process and its children. Return its exit status and its stack.

        This blocks, and may be called from any thread.
        """

    def close(self) -> None: ...
