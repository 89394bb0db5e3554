"""One worker process and the trainer's end of its socket, on which nothing ever blocks."""

from __future__ import annotations

import contextlib
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Sequence

from outpace.processes.process_tree import marking_variable
from outpace.processes.reaper import DETACHED, Reaper
from outpace.processes.shared_memory import SharedFile
from outpace_worker import boot
from outpace_worker.errors import OutpaceError, UsageError
from outpace_worker.ipc import protocol

_CONNECT_SECONDS = 60.0
_STACK_SECONDS = 0.1


class WorkerProcess:
    def __init__(
        self,
        python: str,
        variables: dict[str, str],
        reaper: Reaper,
        scratch: str | None,
        inherited: Sequence[int],
    ) -> None:
        """With a `scratch` folder it uses only what every system has: named files and TCP."""
        self._notes = SharedFile(scratch)
        self._inbox, self._outbox = protocol.Inbox(), bytearray()
        mark = reaper.new_mark()

        def start(channel: str, descriptors: Sequence[int], **more: str) -> None:
            try:
                self._process = subprocess.Popen(
                    [python, boot.__file__, channel, str(self._notes.handle)],
                    stdin=subprocess.DEVNULL,
                    env=variables | more | marking_variable(mark),
                    pass_fds=descriptors,
                    **DETACHED,
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot start a worker with {python}: {error.strerror}."
                ) from None
            self.family = reaper.watch(mark, self._process.pid)

        if scratch is None:
            self.socket, theirs = socket.socketpair()
            with theirs:
                start(str(theirs.fileno()), [theirs.fileno(), self._notes.descriptor, *inherited])
        else:
            password = secrets.token_hex(16)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                start(f"port:{listener.getsockname()[1]}", (), OUTPACE_PASSWORD=password)
                self.socket = self._accept(listener, password.encode())
        self.socket.setblocking(False)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """None while it runs; negative for a signal."""
        return self._process.poll()

    def send(self, kind: int, payload: bytes = b"") -> None:
        self._outbox += protocol.frame(kind, payload)
        self.flush()

    def flush(self) -> bool:
        """Send what the socket has room for, and say whether any is left."""
        try:
            while self._outbox:
                del self._outbox[: self.socket.send(self._outbox)]
        except BlockingIOError:
            return True
        except OSError:  # It is dead, which `receive` will tell.
            self._outbox.clear()
        return False

    def receive(self) -> list[protocol.Message] | None:
        """The messages that have arrived whole, or None once it has hung up."""
        try:
            data = self.socket.recv(protocol.READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return self._inbox.feed(data) if data else None

    def hang_up(self) -> None:
        """Tell it to close its envs and go, even if a fork of the trainer holds the socket too."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def ask_for_its_stack(self) -> None:
        if hasattr(signal, "SIGUSR2"):
            self._process.send_signal(signal.SIGUSR2)
            time.sleep(_STACK_SECONDS)

    def remains(self) -> tuple[int, str]:
        """Once it has been ended: its exit status, and any stack that it left."""
        status, stack = self._process.wait(), self._notes.text()
        self._notes.close()
        return status, stack

    def _accept(self, listener: socket.socket, password: bytes) -> socket.socket:
        """Messages can carry code, so any other local process that connects is turned away."""
        listener.settimeout(0.1)
        for _ in range(round(_CONNECT_SECONDS / 0.1)):
            with contextlib.suppress(OSError):
                connection, _ = listener.accept()
                connection.settimeout(1.0)
                if secrets.compare_digest(connection.recv(len(password)), password):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connection
                connection.close()
            if self.status is not None:  # A closed socket tells of it in the usual way.
                ours, theirs = socket.socketpair()
                theirs.close()
                return ours
        raise OutpaceError("A worker could not connect on 127.0.0.1. Let the firewall allow that.")
