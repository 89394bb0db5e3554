"""A worker's main function: take on the trainer's imports and arguments, and run one job."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import logging
import os
import pickle
import signal
import socket
import sys
import warnings
from typing import Any

from outpace_worker.ipc.connection import Connection, Disconnected
from outpace_worker.ipc.protocol import LOG, SETUP
from outpace_worker.ipc.shared_memory import Handle, open_handle
from outpace_worker.std_streams import guard_streams


def run(sock: socket.socket, stack_file: Handle) -> None:
    """`stack_file` gets the stack of a crash or a hang, which the trainer reads afterwards."""
    stack_descriptor = open_handle(stack_file)
    faulthandler.enable(stack_descriptor)
    guard_streams()
    connection = Connection(sock)
    _handle_signals(connection, stack_descriptor)
    _forward_logs(connection)
    status = 0
    try:
        with connection.reporting_faults():
            setup = connection.expect(SETUP)
            connection.uses_other_python = setup["path"] is None
            sys.argv[:] = setup["argv"]
            if not connection.uses_other_python:
                sys.path[:] = setup["path"]
                register_ids(setup["ids"])
            module, function = setup["entry_point"].split(":")
            getattr(importlib.import_module(module), function)(connection)
    except Disconnected:
        status = 0 if connection.signal is None else 128 + connection.signal
    sys.exit(status)


def _handle_signals(connection: Connection, stack_file: int) -> None:
    worker = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() != worker:  # A simulator that the env forked must stay killable.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        elif number == signal.SIGTERM and not connection.is_closing:
            connection.signal = number
            connection.disconnect()

    # The trainer handles these signals. SIG_IGN would be inherited by simulators.
    for name in ("SIGTERM", "SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), handle)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, handle)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, stack_file)


def _forward_logs(connection: Connection) -> None:
    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            text = record.getMessage()
            with contextlib.suppress(Disconnected):
                connection.send_object(LOG, (getattr(record, "topic", text), text))

    log = logging.getLogger("outpace")
    log.addHandler(Forward(logging.WARNING))
    log.propagate = False


def register_ids(ids: dict[str, bytes]) -> None:
    """Register the Gymnasium ids that the user's script or notebook had registered."""
    if ids:
        registry: Any = importlib.import_module("gymnasium").registry
        warnings.filterwarnings("ignore", ".*Overriding environment")  # A module may repeat one.
        for name, packed in ids.items():
            with contextlib.suppress(Exception):  # This run will never use most of them.
                if name not in registry:
                    registry[name] = pickle.loads(packed)
