"""The Ray actor. It starts one ordinary worker on its node, and passes messages to and from it.

So a crash, a hang or a leftover simulator is handled on a cluster as it is on one machine.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import tempfile
import threading
from time import monotonic, sleep

from outpace.collect.ray.connection import head_address, this_node
from outpace.processes.group import WorkerGroup
from outpace_worker.ipc import protocol
from outpace_worker.ipc.protocol import Message

THREADS = 16  # Ray runs this many calls at once: a `receive`, and any sends that are waiting.
_HEARTBEAT = (protocol.ALIVE, b"")
_HEARTBEAT_SECONDS = 5.0  # Heartbeats are passed on only this often, since Ray calls are slow.
_POLL_SECONDS = 0.5
_HEAD_CHECK_SECONDS = 5.0
# Ray's own setting. Ray itself keeps a node running for much longer if its packets are dropped.
_HEADLESS_SECONDS = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112


class Relay:
    def __init__(self, user_code: bytes) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="outpace-", ignore_cleanup_errors=True)
        self._group = WorkerGroup("outpace.collect.ray.worker:serve", None, threads=1)
        self._process = self._group.start(None)
        self._process.socket.setblocking(True)
        self._process.send(protocol.SETUP, pickle.dumps((user_code, self._scratch.name)))
        self._sending = threading.Lock()
        self._early: dict[int, list[Message]] = {}
        self._next_batch = 0
        threading.Thread(target=self._exit_if_cut_off, args=[head_address()], daemon=True).start()

    def node(self) -> str:
        return this_node()

    def send(self, batch: int, kinds: list[int], *payloads: bytes) -> None:
        """Batches are numbered, since Ray may run the calls in any order."""
        with self._sending:
            self._early[batch] = list(zip(kinds, payloads, strict=True))
            while self._next_batch in self._early:
                for kind, payload in self._early.pop(self._next_batch):
                    self._process.send(kind, payload)
                self._next_batch += 1

    def receive(self) -> list[Message] | None:
        """Wait for the worker's next messages. None means that it has exited."""
        process, began = self._process, monotonic()
        has_heartbeat = False
        while not (has_heartbeat and monotonic() - began > _HEARTBEAT_SECONDS):
            if select.select([process.socket], [], [], _POLL_SECONDS)[0]:
                messages = process.receive()
                if messages is None or any(message != _HEARTBEAT for message in messages):
                    return messages
                has_heartbeat |= bool(messages)
            elif process.status is not None:
                return None
        return [_HEARTBEAT]

    def stop(self, is_hung: bool) -> tuple[int, str]:
        self._group.disconnect(self._process)
        status_and_stack = self._group.reap(self._process, is_hung)
        self._group.close()
        self._scratch.cleanup()
        return status_and_stack

    def _exit_if_cut_off(self, head: str) -> None:
        """The trainer cannot stop it then, and its simulators may hold ports or licences."""
        host, _, port = head.rpartition(":")
        failures = 0  # Counted and not timed, since the machine may have been suspended.
        while failures * _HEAD_CHECK_SECONDS < _HEADLESS_SECONDS:
            failures, due = failures + 1, monotonic() + _HEAD_CHECK_SECONDS
            with contextlib.suppress(OSError):
                socket.create_connection((host.strip("[]"), int(port)), _HEAD_CHECK_SECONDS).close()
                failures = 0
            sleep(max(0.0, due - monotonic()))
        self._scratch.cleanup()
        os._exit(1)  # The reaper's helper ends the worker and its simulators.
