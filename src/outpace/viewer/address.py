"""Open the socket on which the page is served."""

from __future__ import annotations

import errno
import ipaddress
import os
import secrets
import socket
from typing import NamedTuple

from outpace_worker.errors import UsageError

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8765
_PORTS_TO_TRY = 20


class Endpoint(NamedTuple):
    listener: socket.socket
    host: str
    token: str | None

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @property
    def url(self) -> str:
        name = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        query = f"?token={self.token}" if self.token else ""
        if ":" in name:
            name = f"[{name}]"
        return f"http://{name}:{self.port}/{query}"


def listen(host: str = LOOPBACK, port: int = DEFAULT_PORT) -> Endpoint:
    """Listen on `port`. If it is busy, try the next few ports, and then any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in (*range(port, min(port + _PORTS_TO_TRY, 1 << 16)), 0):
        try:
            listener = socket.create_server((host, candidate), family=family)
        except (OSError, TypeError, UnicodeError) as error:
            code = getattr(error, "errno", None)
            if candidate and code in (errno.EADDRINUSE, errno.EACCES):
                continue
            cause = os.strerror(code) if code and code > 0 else "no such address"
            raise UsageError(
                f"Cannot listen on {host!r}: {cause}. Give --host an address of this machine."
            ) from None
        return Endpoint(listener, host, token_for(listener.getsockname()[0]))
    raise AssertionError("Port 0 is never busy.")


def token_for(address: str) -> str | None:
    """Return a new access token, unless only this machine can reach `address`."""
    return None if ipaddress.ip_address(address).is_loopback else secrets.token_urlsafe(24)
