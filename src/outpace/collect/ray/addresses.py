"""What `--ray ADDRESS` means: whether a cluster is there, and how to keep Ray on this machine."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from outpace_worker.errors import UsageError

LOCAL, AUTO = "local", "auto"
SPANS_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # On any system, despite its name.
_ANSWER_SECONDS = 4.0
# HTTP/2's preface and an empty SETTINGS frame, which any gRPC server answers with its own.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_TOKEN = secrets.token_hex(32)  # One for the process, since Ray remembers the first that it reads.
_MAX_FOLDER_LENGTH = 30  # Ray's sockets lie deep inside it, and their paths end at 107 characters.


@contextlib.contextmanager
def ray_options(address: str, stack: contextlib.ExitStack) -> Iterator[dict[str, Any]]:
    """Import and start Ray inside this block, with these options. `stack` must outlive Ray."""
    variables: dict[str, str] = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {}
    if address == LOCAL:
        is_short = len(tempfile.gettempdir()) < _MAX_FOLDER_LENGTH - len("/ray12345678")
        where = None if is_short or os.name != "posix" else "/tmp"
        folder = tempfile.TemporaryDirectory(prefix="ray", dir=where, ignore_cleanup_errors=True)
        variables, options = loopback_only(Path(stack.enter_context(folder)))
    elif address != AUTO and _is_on_loopback(address):
        variables[SPANS_MACHINES] = "0"
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield options
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def loopback_only(home: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Variables and options under which Ray 2.61 opens no socket beyond loopback."""
    # Without this file it asks the clouds' metadata addresses where it is, telemetry or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text(_TOKEN)
    variables = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Which would move with the home.
        "RAY_USAGE_STATS_ENABLED": "0",
        SPANS_MACHINES: "0",  # Or 127.0.0.1 is swapped for the routable address.
    }
    return variables, {
        "include_dashboard": False,
        "resources": {"TPU": 0},  # Finding one would also lead to a metadata address.
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(home),
    }


def own_home() -> dict[str, str]:
    """The variables that give a local cluster's envs the user's home folder back."""
    return dict.fromkeys(("HOME", "USERPROFILE"), os.path.expanduser("~"))


def _is_on_loopback(address: str) -> bool:
    """Raises unless a gRPC server answers there. Ray itself would retry for many minutes."""
    fix = "Give the address that `ray start --head` printed, or use --ray local."
    try:
        parts = urlsplit(f"//{address}")
        place = parts.hostname, parts.port
    except ValueError:
        place = None, None
    if "://" in address or not (place[0] and place[1]):
        raise UsageError(f"--ray must be local, auto or HOST:PORT, not {address!r}. {fix}")
    try:
        with socket.create_connection((place[0], place[1]), _ANSWER_SECONDS) as connection:
            connection.sendall(_GREETING)
            # Under TLS it would not answer such a greeting.
            if os.environ.get("RAY_USE_TLS") or connection.recv(9)[3:4] == _SETTINGS:
                return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
            problem = "something else answers there"
    except (OSError, UnicodeError) as error:
        problem = (getattr(error, "strerror", None) or str(error)).lower()
    raise UsageError(f"No Ray cluster can be reached at {address}: {problem}. {fix}")
