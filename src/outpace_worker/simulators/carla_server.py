"""Reach a CARLA server, or launch one."""

from __future__ import annotations

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import time
from typing import Any, Sequence

from ..errors import UsageError, suggest_file

_PORTS_EACH = 3
_PORT_RANGE = range(10_000, 30_000, _PORTS_EACH)  # Below those that the system hands out.
_LAUNCH_SECONDS = 100.0
_GREETING_SECONDS = 2.0
_EXIT_SECONDS = 3.0


def addresses(place: str) -> list[tuple[str, int]]:
    """Of HOST:PORT, or of several with commas between. Anything else is a program, and has none."""
    found = [re.fullmatch(r"([\w.-]+):(\d{1,5})", part.strip()) for part in place.split(",")]
    return [(match[1], int(match[2])) for match in found if match] if all(found) else []


class Server:
    def __init__(
        self, carla: Any, place: str, index: int, args: Sequence[str], timeout: float
    ) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        known = addresses(place)
        if index >= len(known) > 0:
            raise UsageError(
                f"Each copy needs a CARLA server of its own, and {len(known)} were given. List "
                "more, with commas between them, or lower --envs."
            )
        host, port = known[index] if known else self._launch(place, args)
        self.address = f"{host}:{port}"
        try:
            self._greet(carla, host, port, timeout if known else _LAUNCH_SECONDS)
        except BaseException:
            self.close()
            raise
        self.client.set_timeout(timeout)

    @property
    def is_ours(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        process, self._process = self._process, None
        for number in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            if process:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    # CarlaUE4.sh only starts the server, so its whole group must go.
                    os.killpg(process.pid, number) if os.name == "posix" else process.kill()
                    process.wait(_EXIT_SECONDS)

    def _launch(self, program: str, args: Sequence[str]) -> tuple[str, int]:
        if not os.path.isfile(program):
            raise UsageError(
                f"There is no CARLA server at {program!r}.{suggest_file(program)} Give "
                "carla:HOST:PORT for one that runs, or the path of CarlaUE4.sh."
            )
        if not os.access(program, os.X_OK):
            raise UsageError(f"The CARLA server may not be run. Allow it: chmod +x {program!r}")
        port = free_ports()
        command = [program, f"-carla-rpc-port={port}", "-RenderOffScreen", "-nosound", *args]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        return "127.0.0.1", port

    def _greet(self, carla: Any, host: str, port: int, seconds: float) -> None:
        deadline, version = time.monotonic() + seconds, None
        while version is None:
            if self._process and self._process.poll() is not None:
                raise ConnectionError(
                    f"The CARLA server ended as it started, with status {self._process.poll()}. "
                    "Its own output is above. It needs a GPU with Vulkan, and will not run as root."
                )
            try:
                # The client never tries again once it has been refused.
                socket.create_connection((host, port), _GREETING_SECONDS).close()
                self.client = carla.Client(host, port)
                self.client.set_timeout(_GREETING_SECONDS)
                version = self.client.get_server_version()
            except (OSError, RuntimeError):
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"No CARLA server answered at {self.address} in {seconds:g} s. Start one "
                        f"with: CarlaUE4.sh -carla-rpc-port={port} -RenderOffScreen"
                    ) from None
                time.sleep(0.1)
        versions = version, self.client.get_client_version()
        theirs, ours = (re.match(r"\d+\.\d+\.\d+", each) for each in versions)  # Or a commit.
        if theirs and ours and theirs[0] != ours[0]:
            raise UsageError(
                f"The CARLA server at {self.address} is version {theirs[0]}, and the client is "
                f"{ours[0]}. Run `pip install carla=={theirs[0]}` under a Python that it "
                "supports, and give that interpreter as --python PATH."
            )


def free_ports() -> int:
    """The first of a server's. At random, since others may be choosing at the same moment."""
    while True:
        first = random.SystemRandom().choice(_PORT_RANGE)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + _PORTS_EACH):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
