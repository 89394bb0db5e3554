"""Connect to a CARLA server, or launch one."""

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

from outpace_worker.errors import UsageError, suggest_file

_PORTS_PER_SERVER = 3
_PORT_RANGE = range(10_000, 30_000, _PORTS_PER_SERVER)  # Below the system's ephemeral ports.
_LAUNCH_SECONDS = 100.0
_CONNECT_SECONDS = 2.0
_EXIT_SECONDS = 3.0


def addresses(location: str) -> list[tuple[str, int]]:
    """Parse a comma-separated list of HOST:PORT. Return [] for anything else, such as a path."""
    matches = [re.fullmatch(r"([\w.-]+):(\d{1,5})", part.strip()) for part in location.split(",")]
    return [(match[1], int(match[2])) for match in matches if match] if all(matches) else []


class CarlaServer:
    def __init__(
        self, carla: Any, location: str, index: int, args: Sequence[str], timeout: float
    ) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        known = addresses(location)
        if index >= len(known) > 0:
            raise UsageError(
                f"Each env instance needs its own CARLA server, and {len(known)} were given. "
                "List more, with commas between them, or lower --envs."
            )
        self._carla = carla
        self._host_and_port = host, port = known[index] if known else self._launch(location, args)
        self.address = f"{host}:{port}"
        start_seconds = max(timeout, _LAUNCH_SECONDS)
        try:
            self._check_version(timeout if known else start_seconds)
            # A server reports its version long before its first map has loaded.
            failure = (
                f"The CARLA server at {self.address} answers, but its world did not start in "
                f"{start_seconds:g} s. If it is only slow, give --env-arg timeout=SECONDS."
            )
            self.world = self._call_with_retries("get_world", timeout, start_seconds, failure)
        except BaseException:
            self.close()
            raise

    @property
    def was_launched(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        process, self._process = self._process, None
        for signal_number in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            if process:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    # CarlaUE4.sh is only a launcher, so signal its whole process group.
                    os.killpg(process.pid, signal_number) if os.name == "posix" else process.kill()
                    process.wait(_EXIT_SECONDS)

    def _launch(self, program: str, args: Sequence[str]) -> tuple[str, int]:
        if not os.path.isfile(program):
            raise UsageError(
                f"There is no CARLA server at {program!r}.{suggest_file(program)} Give "
                "carla:HOST:PORT for one that runs, or the path of CarlaUE4.sh."
            )
        if not os.access(program, os.X_OK):
            raise UsageError(f"The CARLA server is not executable. Run: chmod +x {program!r}")
        port = free_ports()
        command = [program, f"-carla-rpc-port={port}", "-RenderOffScreen", "-nosound", *args]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        return "127.0.0.1", port

    def _call_with_retries(
        self, method: str, try_seconds: float, seconds: float, failure: str
    ) -> Any:
        """Call a method of the client, on a server that may still be starting."""
        deadline = time.monotonic() + seconds
        while True:
            if self._process and self._process.poll() is not None:
                raise ConnectionError(
                    f"The CARLA server ended as it started, with status {self._process.poll()}. "
                    "Its own output is above. It needs a GPU with Vulkan, and will not run as root."
                )
            try:
                # A client never reconnects after a failure, so each try makes a new one.
                socket.create_connection(self._host_and_port, _CONNECT_SECONDS).close()
                self.client = self._carla.Client(*self._host_and_port)
                self.client.set_timeout(try_seconds)
                return getattr(self.client, method)()
            except (OSError, RuntimeError):
                if time.monotonic() > deadline:
                    raise ConnectionError(failure) from None
                time.sleep(0.1)

    def _check_version(self, seconds: float) -> None:
        failure = (
            f"No CARLA server answered at {self.address} in {seconds:g} s. Start one "
            f"with: CarlaUE4.sh -carla-rpc-port={self._host_and_port[1]} -RenderOffScreen"
        )
        version = self._call_with_retries("get_server_version", _CONNECT_SECONDS, seconds, failure)
        versions = version, self.client.get_client_version()
        # A version may be a commit hash, which cannot be compared.
        server, client = (re.match(r"\d+\.\d+\.\d+", each) for each in versions)
        if server and client and server[0] != client[0]:
            raise UsageError(
                f"The CARLA server at {self.address} is version {server[0]}, and the client is "
                f"{client[0]}. Run `pip install carla=={server[0]}` under a Python that it "
                "supports, and give that interpreter as --python PATH."
            )


def free_ports() -> int:
    """Return the first of a server's ports. It is random, since others may be choosing too."""
    while True:
        first = random.SystemRandom().choice(_PORT_RANGE)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + _PORTS_PER_SERVER):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
