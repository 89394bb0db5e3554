"""Run as a script, by any interpreter, to start a worker: `python boot.py CHANNEL STACK_FILE`.

Workers are always new programs. A fork would inherit CUDA and GL state, and `multiprocessing`
would run the user's script again.
"""

import importlib.util
import os
import socket
import sys
from typing import Any

UNSUPPORTED_PYTHON = 78  # The exit status of an interpreter that is too old, or has no NumPy.


def _connect(channel: str) -> socket.socket:
    if channel.startswith("port:"):
        connection = socket.create_connection(("127.0.0.1", int(channel[len("port:") :])))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(os.environ.pop("OUTPACE_PASSWORD").encode())
        return connection
    # A duplicate has a number low enough for `select`, and no simulator inherits it.
    connection = socket.socket(fileno=os.dup(int(channel)))
    os.close(int(channel))
    return connection


def _import_own_package(folder: str) -> None:
    """Import by path, since the folder around it holds packages built for the trainer's Python."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec: Any = importlib.util.spec_from_file_location(
        "outpace_worker", os.path.join(folder, "__init__.py")
    )
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "__main__":
    if sys.hexversion < 0x03070000 or not importlib.util.find_spec("numpy"):
        sys.exit(UNSUPPORTED_PYTHON)
    _channel, _stack_file = sys.argv[1:]
    del sys.argv[1:]  # Some envs parse it.
    _connection = _connect(_channel)
    _import_own_package(os.path.dirname(os.path.realpath(__file__)))
    from outpace_worker.ipc.main import run

    run(_connection, int(_stack_file) if _stack_file.isdigit() else _stack_file)
