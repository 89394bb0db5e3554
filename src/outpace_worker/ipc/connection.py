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


class Hangup(BaseException):
    """It is time to close the envs and go. No env's `except Exception` can swallow it."""


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self.is_foreign = False  # Whether the trainer runs under another interpreter.
        self.is_leaving = False
        self.signal: int | None = None
        self.waiter = Waiter(lambda timeout: select.select([connection], [], [], timeout)[0])
        self._connection = connection
        self._inbox = protocol.Inbox()
        self._unread: deque[protocol.Message] = deque()
        self._sending = threading.RLock()
        connection.setblocking(True)

    def send(self, kind: int, payload: bytes = b"") -> None:
        try:
            with self._sending:
                self._connection.sendall(protocol.frame(kind, payload))
        except OSError:
            self.hang_up()

    def tell(self, kind: int, value: Any) -> None:
        self.send(kind, self.pack(value))

    def pack(self, value: Any) -> bytes:
        if self.is_foreign:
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
                data = self._connection.recv(protocol.READ_BYTES)
            except OSError:
                data = b""
            if not data:
                self.hang_up()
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

    def hang_up(self) -> NoReturn:
        self.is_leaving |= threading.current_thread() is threading.main_thread()
        raise Hangup

    @contextlib.contextmanager
    def reporting_faults(self) -> Iterator[None]:
        """Put it inside whatever closes the envs, since closing a broken one may hang."""
        try:
            yield
        except Exception as error:
            self.tell(protocol.FAULT, Fault.of(error))
            self.hang_up()
