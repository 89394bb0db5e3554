"""A worker's job under the `central` plan: step its env instances when the trainer asks.

The instances take turns on the main thread, unless they mostly wait. Then each is made, stepped
and closed on a thread of its own, so that none stalls another.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from typing import Any

import numpy as np

from outpace_worker.envs.factory import EnvFactory
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection, Disconnected
from outpace_worker.ipc.serve import EnvConfig
from outpace_worker.ipc.step_server import WorkerConfig, make_step_server
from outpace_worker.ipc.waiting import AwakeClock
from outpace_worker.spec import Spec


def serve(
    connection: Connection, env_config: EnvConfig, env_factory: EnvFactory, config: WorkerConfig
) -> None:
    if config.threaded and len(config.instances) > 1:
        _serve_on_threads(connection, env_config, env_factory, config)
    server = make_step_server(connection, env_factory, config.instances, config)
    connection.waiter.may_spin = config.may_spin
    connection.send(protocol.ALIVE, protocol.FIRST_RESET)
    while True:
        kind, payload = connection.next()
        if kind == protocol.ALIVE:  # The reply shows that all earlier messages are handled.
            connection.send(kind, payload)
        else:
            server.handle(kind, payload)


class _EnvThread:
    """One env instance, and its queue of messages."""

    def __init__(self, connection: Connection, instance: int, config: WorkerConfig) -> None:
        self.instance = instance
        self.work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_made = threading.Event()
        self.handled = 0
        self.is_busy = False
        self._connection, self._config = connection, config

    def launch_and_run(self, env_config: EnvConfig, spec: Spec) -> None:
        connection = self._connection
        with contextlib.suppress(Disconnected), connection.reporting_faults():
            env_factory = env_config.launch(self.instance)
            with contextlib.closing(env_factory), connection.reporting_faults():
                spec.require_same_spaces(env_factory.spec, self.instance)
                try:
                    self.run(env_factory)
                except SystemExit as exit:  # It would silently end only this thread.
                    os._exit(exit.code if isinstance(exit.code, int) else 1)
        self.is_made.set()

    def run(self, env_factory: EnvFactory) -> None:
        instances = range(self.instance, self.instance + 1)
        server = make_step_server(self._connection, env_factory, instances, self._config)
        self.is_made.set()
        for kind, payload in iter(self.work.get, None):
            if kind == protocol.ALIVE:
                payload()
                continue
            self.is_busy = True
            server.handle(kind, payload)
            self.is_busy = False
            self.handled += 1
        self._connection.disconnect()


def _serve_on_threads(
    connection: Connection, env_config: EnvConfig, env_factory: EnvFactory, config: WorkerConfig
) -> None:
    env_threads = [_EnvThread(connection, instance, config) for instance in config.instances]
    started = []
    try:
        for env_thread in env_threads[1:]:  # In turn, since constructors are rarely thread-safe.
            args = env_config, env_factory.spec
            started.append(
                threading.Thread(target=env_thread.launch_and_run, args=args, daemon=True)
            )
            started[-1].start()
            env_thread.is_made.wait()
            connection.send(protocol.ALIVE)
        connection.send(protocol.ALIVE, protocol.FIRST_RESET)
        threading.Thread(
            target=_dispatch, args=(connection, env_threads, config), daemon=True
        ).start()
        with connection.reporting_faults():
            env_threads[0].run(env_factory)
    finally:
        for env_thread in env_threads:
            env_thread.work.put(None)
        env_factory.close()  # First, in case another instance hangs.
        for thread in started:
            thread.join()


def _dispatch(connection: Connection, env_threads: list[_EnvThread], config: WorkerConfig) -> None:
    """Pass messages to the threads, and time them: the trainer cannot see that just one hangs."""
    clock, all_reset = AwakeClock(config.step_timeout), threading.Event()
    last_progress = [(0, 0.0)] * len(env_threads)
    with contextlib.suppress(Disconnected):
        while True:
            kind, payload = connection.receive(clock.tick) or (None, b"")
            if kind == protocol.STEP:
                for instance in np.frombuffer(payload, np.int64)[:, None]:
                    env_threads[instance[0] - config.instances.start].work.put(
                        (kind, instance.tobytes())
                    )
            elif kind is not None:
                work = (
                    _reply_when_all_arrive(connection, payload, len(env_threads), all_reset)
                    if kind == protocol.ALIVE
                    else payload
                )
                for env_thread in env_threads:
                    env_thread.work.put((kind, work))
            now = clock.read()
            limit = config.step_timeout * (
                1 if all_reset.is_set() else protocol.FIRST_RESET_TIMEOUTS
            )
            for i, env_thread in enumerate(env_threads):
                if not env_thread.is_busy or env_thread.handled != last_progress[i][0]:
                    last_progress[i] = env_thread.handled, now
                elif now - last_progress[i][1] > limit:
                    connection.send_object(
                        protocol.FAULT,
                        Fault(Fault.HUNG, protocol.overdue(limit), env_thread.instance),
                    )
                    connection.disconnect()
    for env_thread in env_threads:
        env_thread.work.put(None)


def _reply_when_all_arrive(
    connection: Connection, payload: bytes, count: int, done: threading.Event
) -> Any:
    """Return what each thread calls when it reaches an ALIVE message. The last one replies."""
    remaining = list(range(count))

    def arrive() -> None:
        if remaining.pop() == 0:
            done.set()
            connection.send(protocol.ALIVE, payload)

    return arrive
