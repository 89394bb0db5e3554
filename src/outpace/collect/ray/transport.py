"""The Ray transport: each worker process runs on some node of a cluster, behind a `Relay`."""

from __future__ import annotations

import contextlib
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import perf_counter
from typing import Any

from outpace.collect.ray import relay
from outpace.collect.ray.connection import ActorLost, Cluster, ObjectRef
from outpace.processes.faults import LOST_ACTOR
from outpace_worker.errors import Fault, OutpaceError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.protocol import Message

UNREACHABLE = 256  # In place of an exit status, if the actor did not answer when it was stopped.
_PLACEMENT_SECONDS = 20.0  # An actor that Ray has not placed by then is waiting for a CPU.
_STOP_SECONDS = 15.0

log = logging.getLogger("outpace")


class RayProcess:
    status = None  # `receive` reports an exit.

    def __init__(self, transport: RayTransport, actor: Any) -> None:
        self.actor = actor
        self.node = ""  # Empty until Ray has placed the actor.
        self.reply: ObjectRef = actor.node.remote()  # The one call that is always open.
        self._transport = transport
        self._started_at = perf_counter()
        self._outbox: list[Message] = []
        self._batches = 0

    @property
    def is_waiting_for_cpu(self) -> bool:
        return not self.node and perf_counter() - self._started_at > _PLACEMENT_SECONDS

    def send(self, kind: int, payload: bytes = b"") -> None:
        """Other messages wait for the next request or `wait`, since each Ray call is slow."""
        if kind == protocol.WEIGHTS:  # Only the newest are worth sending.
            self._outbox = [message for message in self._outbox if message[0] != kind]
        self._outbox.append((kind, payload))
        if kind == protocol.STEP:
            self.flush()

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        share = self._transport.share_weights
        payloads = [share(data) if kind == protocol.WEIGHTS else data for kind, data in messages]
        self.actor.send.remote(self._batches, [kind for kind, _ in messages], *payloads)
        self._batches += 1

    @property
    def needs_flush(self) -> bool:
        return any(kind != protocol.WEIGHTS for kind, _ in self._outbox)

    def receive(self) -> list[Message] | None:
        cluster = self._transport.cluster
        try:
            reply = cluster.get(self.reply)
        except ActorLost:
            cluster.suspect_nodes.add(self.node)
            return [(protocol.FAULT, pickle.dumps(LOST_ACTOR))]
        except OutpaceError as error:
            return [(protocol.FAULT, pickle.dumps(Fault.of(error)))]
        self.reply = self.actor.receive.remote()
        if not self.node:
            self.node = reply
            cluster.suspect_nodes.discard(reply)
            return []
        messages: list[Message] | None = reply
        return messages


class RayTransport:
    def __init__(self, cluster: Cluster, cpus_each: float, user_code: ObjectRef) -> None:
        self.cluster = cluster
        self.running: dict[Any, RayProcess] = {}  # By key, until they are disconnected.
        # Weights go into the object store once, and from there once to each node.
        self.share_weights = lru_cache(maxsize=1)(cluster.put)
        self._cpus_each, self._user_code = cpus_each, user_code
        self._local: RayProcess | None = None
        self._has_warned = False

    def start(self, key: Any) -> RayProcess:
        # One actor is kept on this node if possible, since a viewer's frames must come from here.
        is_local = self._local not in self.running.values()
        actor = self.cluster.start_actor(
            relay.Relay, self._user_code, self._cpus_each, relay.THREADS, is_local
        )
        process = self.running[key] = RayProcess(self, actor)
        if is_local:
            self._local = process
        return process

    def wait(self, timeout: float) -> list[Any]:
        for process in self.running.values():
            if process.node and process.needs_flush:
                process.flush()
        keys = {process.reply: key for key, process in self.running.items()}
        ready = [keys.pop(reply) for reply in self.cluster.wait(list(keys), timeout)]
        # Only those that are still silent, since the trainer may have been compiling until now.
        if not self._has_warned and any(self.running[k].is_waiting_for_cpu for k in keys.values()):
            self._has_warned = True
            log.warning("An actor is waiting for a free CPU. Add a node, or free one.")
        return ready

    def disconnect(self, process: RayProcess) -> None:
        self.running = {key: other for key, other in self.running.items() if other is not process}

    def reap(self, process: RayProcess, is_hung: bool) -> tuple[int, str]:
        status_and_stack = UNREACHABLE, ""
        with contextlib.suppress(Exception):  # The actor or the whole cluster may be gone.
            if process.node:
                stopping = process.actor.stop.remote(is_hung)
                status_and_stack = self.cluster.get(stopping, _STOP_SECONDS)
        with contextlib.suppress(Exception):
            self.cluster.kill(process.actor)
        return status_and_stack

    def close(self) -> None:
        processes, self.running = list(self.running.values()), {}
        with ThreadPoolExecutor(max(1, len(processes))) as threads:
            for process in processes:
                threads.submit(self.reap, process, False)
