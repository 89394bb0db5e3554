"""A worker's life: take on the trainer's surroundings, do one job, and leave."""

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

from outpace_worker.ipc.connection import Connection, Hangup
from outpace_worker.ipc.protocol import LOG, SETUP
from outpace_worker.ipc.shared_memory import Handle, open_handle
from outpace_worker.std_streams import guard_streams


def run(connection: socket.socket, notes: Handle) -> None:
    """`notes` is a file for the stack of a crash or a hang, which the trainer reads afterwards."""
    notes_descriptor = open_handle(notes)
    faulthandler.enable(notes_descriptor)
    guard_streams()
    link = Connection(connection)
    _handle_signals(link, notes_descriptor)
    _forward_logs(link)
    status = 0
    try:
        with link.reporting_faults():
            setup = link.expect(SETUP)
            link.is_foreign = setup["path"] is None
            sys.argv[:] = setup["argv"]
            if not link.is_foreign:
                sys.path[:] = setup["path"]
                register_ids(setup["ids"])
            module, function = setup["job"].split(":")
            getattr(importlib.import_module(module), function)(link)
    except Hangup:
        status = 0 if link.signal is None else 128 + link.signal
    sys.exit(status)


def _handle_signals(link: Connection, notes: int) -> None:
    worker = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() != worker:  # A simulator that the env forked must stay killable.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        elif number == signal.SIGTERM and not link.is_leaving:
            link.signal = number
            link.hang_up()

    # What the others mean is the trainer's to decide. Ignoring them would pass on to simulators.
    for name in ("SIGTERM", "SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), handle)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, handle)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, notes)


def _forward_logs(link: Connection) -> None:
    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            text = record.getMessage()
            with contextlib.suppress(Hangup):
                link.tell(LOG, (getattr(record, "topic", text), text))

    log = logging.getLogger("outpace")
    log.addHandler(Forward(logging.WARNING))
    log.propagate = False


def register_ids(ids: dict[str, bytes]) -> None:
    """The Gymnasium ids that the user's script or notebook had registered."""
    if ids:
        registry: Any = importlib.import_module("gymnasium").registry
        warnings.filterwarnings("ignore", ".*Overriding environment")  # If a module does so again.
        for name, packed in ids.items():
            with contextlib.suppress(Exception):  # Most of them this run will never use.
                if name not in registry:
                    registry[name] = pickle.loads(packed)
