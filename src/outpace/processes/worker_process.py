"""One local worker process, and the non-blocking socket to it."""

from __future__ import annotations

import contextlib
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from itertools import product

import psutil

from outpace.processes.process_tree import tag_variable
from outpace.processes.reaper import DETACHED, Reaper
from outpace.processes.shared_memory import SharedFile
from outpace_worker import boot
from outpace_worker.errors import OutpaceError, UsageError
from outpace_worker.ipc import protocol

_CONNECT_SECONDS = 60.0
_STACK_SECONDS = 0.1
_BUFFERS, _BUFFER_BYTES = (socket.SO_SNDBUF, socket.SO_RCVBUF), 200_000  # macOS starts with 8 kB.


class WorkerProcess:
    def __init__(
        self,
        python: str,
        environment: dict[str, str],
        reaper: Reaper,
        is_portable: bool,
        inherited: Sequence[int],
    ) -> None:
        """If `is_portable`, it uses named files and TCP, which every system has."""
        self._stack_file = SharedFile(is_portable)
        self._inbox, self._outbox = protocol.Inbox(), bytearray()
        tag = reaper.new_tag()

        def start(channel: str, descriptors: Sequence[int], **extra: str) -> None:
            try:
                self._process = subprocess.Popen(
                    [python, boot.__file__, channel, str(self._stack_file.handle)],
                    stdin=subprocess.DEVNULL,
                    env=environment | extra | tag_variable(tag),
                    pass_fds=descriptors,
                    **DETACHED,
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot start a worker with {python}: {error.strerror}."
                ) from None
            self.tree = reaper.watch(tag, self._process.pid)
            self.worker = self.tree.worker

        if not is_portable:
            self.socket, workers_end = socket.socketpair()
            for end, option in product((self.socket, workers_end), _BUFFERS):
                if end.getsockopt(socket.SOL_SOCKET, option) < _BUFFER_BYTES:
                    end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
            with workers_end:
                start(
                    str(workers_end.fileno()),
                    [workers_end.fileno(), self._stack_file.descriptor, *inherited],
                )
        else:
            password = secrets.token_hex(16)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                start(f"port:{listener.getsockname()[1]}", (), OUTPACE_PASSWORD=password)
                self.socket = self._accept(listener, password.encode())
        self.socket.setblocking(False)

    @property
    def pid(self) -> int:
        return self.worker.pid

    def note_pid(self, pid: int) -> None:
        """Take the id that the worker gives. What was started may be a launcher, as on Windows."""
        if pid != self.pid:
            with contextlib.suppress(psutil.Error):  # In a container, the id means nothing here.
                children = self.tree.worker.children(recursive=True)
                self.worker = next((c for c in children if c.pid == pid), self.worker)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def send(self, kind: int, payload: bytes = b"") -> None:
        self._outbox += protocol.frame(kind, payload)
        self.flush()

    def flush(self) -> bool:
        """Send what the socket has room for. Return whether anything is left to send."""
        # Taken out first, or a Ctrl-C during `send` would make the next call send it again.
        unsent, self._outbox = self._outbox, bytearray()
        try:
            while unsent:
                del unsent[: self.socket.send(unsent)]
        except BlockingIOError:
            self._outbox = unsent
            return True
        except OSError:  # The worker is dead, which `receive` will report.
            pass
        return False

    def receive(self) -> list[protocol.Message] | None:
        try:
            while data := self.socket.recv(protocol.READ_BYTES):
                if messages := self._inbox.feed(data):
                    return messages
        except BlockingIOError:
            return []
        except OSError:
            pass
        return None

    def disconnect(self) -> None:
        """The worker then exits, even if a fork of the trainer holds the socket too."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def request_stack(self) -> None:
        if hasattr(signal, "SIGUSR2"):
            with contextlib.suppress(psutil.Error):
                self.worker.send_signal(signal.SIGUSR2)
            time.sleep(_STACK_SECONDS)

    def exit_status_and_stack(self) -> tuple[int, str]:
        """Call it after the process has been ended."""
        status, stack = self._process.wait(), self._stack_file.text()
        self._stack_file.close()
        return status, stack

    def _accept(self, listener: socket.socket, password: bytes) -> socket.socket:
        """Messages can carry code, so a local process without the password is refused."""
        listener.settimeout(0.1)
        for _ in range(round(_CONNECT_SECONDS / 0.1)):
            with contextlib.suppress(OSError):
                connection, _ = listener.accept()
                connection.settimeout(1.0)
                if secrets.compare_digest(connection.recv(len(password)), password):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connection
                connection.close()
            if self.status is not None:  # A closed socket reports the death in the usual way.
                own_end, workers_end = socket.socketpair()
                workers_end.close()
                return own_end
        raise OutpaceError("A worker could not connect on 127.0.0.1. Let the firewall allow that.")
