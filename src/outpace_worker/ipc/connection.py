"""A worker's end of its socket."""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
import threading
from collections import deque
from typing import Any, Iterator, NoReturn

from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.waiting import Waiter


class Disconnected(BaseException):
    """The worker must close its envs and exit. An env's `except Exception` cannot swallow it."""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.uses_other_python = False  # Whether the trainer runs under another interpreter.
        self.is_closing = False
        self.signal: int | None = None
        self.waiter = Waiter(lambda timeout: select.select([sock], [], [], timeout)[0])
        self._socket = sock
        self._inbox = protocol.Inbox()
        self._unread: deque[protocol.Message] = deque()
        self._sending = threading.RLock()
        sock.setblocking(True)

    def send(self, kind: int, payload: bytes = b"") -> None:
        try:
            with self._sending:
                self._socket.sendall(protocol.frame(kind, payload))
        except OSError:
            self.disconnect()

    def send_object(self, kind: int, value: Any) -> None:
        self.send(kind, self.pack(value))

    def pack(self, value: Any) -> bytes:
        if self.uses_other_python:
            return protocol.pack_portably(value)
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):  # Of a class from a script or a notebook.
            import cloudpickle

            return bytes(cloudpickle.dumps(value))

    def receive(self, timeout: float | None = None) -> protocol.Message | None:
        while not self._unread:
            if not self.waiter.wait(timeout):
                return None
            try:
                data = self._socket.recv(protocol.READ_BYTES)
            except OSError:
                data = b""
            if not data:
                self.disconnect()
            self._unread.extend(self._inbox.feed(data))
        return self._unread.popleft()

    def next(self) -> protocol.Message:
        message = self.receive()
        assert message is not None
        return message

    def expect(self, kind: int) -> Any:
        found, payload = self.next()
        assert found == kind, (found, kind)
        return pickle.loads(payload)

    def disconnect(self) -> NoReturn:
        self.is_closing |= threading.current_thread() is threading.main_thread()
        raise Disconnected

    @contextlib.contextmanager
    def reporting_faults(self) -> Iterator[None]:
        """Use it inside the block that closes the envs, since closing a broken env may hang."""
        try:
            yield
        except Exception as error:
            self.send_object(protocol.FAULT, Fault.of(error))
            self.disconnect()
