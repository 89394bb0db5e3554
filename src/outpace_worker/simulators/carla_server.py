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

from outpace_worker.errors import UsageError, suggest_file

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
        self._carla = carla
        self._place = host, port = known[index] if known else self._launch(place, args)
        self.address = f"{host}:{port}"
        starting = max(timeout, _LAUNCH_SECONDS)
        try:
            self._check_version(timeout if known else starting)
            # A server tells its version long before its first map has loaded.
            failure = (
                f"The CARLA server at {self.address} answers, but its world did not start in "
                f"{starting:g} s. If it is only slow, give --env-arg timeout=SECONDS."
            )
            self.world = self._ask("get_world", timeout, starting, failure)
        except BaseException:
            self.close()
            raise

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

    def _ask(self, question: str, each_try: float, seconds: float, failure: str) -> Any:
        """The answer to one of the client's methods, from a server that may still be starting."""
        deadline = time.monotonic() + seconds
        while True:
            if self._process and self._process.poll() is not None:
                raise ConnectionError(
                    f"The CARLA server ended as it started, with status {self._process.poll()}. "
                    "Its own output is above. It needs a GPU with Vulkan, and will not run as root."
                )
            try:
                # A client never tries again once it has failed, so each try has a new one.
                socket.create_connection(self._place, _GREETING_SECONDS).close()
                self.client = self._carla.Client(*self._place)
                self.client.set_timeout(each_try)
                return getattr(self.client, question)()
            except (OSError, RuntimeError):
                if time.monotonic() > deadline:
                    raise ConnectionError(failure) from None
                time.sleep(0.1)

    def _check_version(self, seconds: float) -> None:
        failure = (
            f"No CARLA server answered at {self.address} in {seconds:g} s. Start one "
            f"with: CarlaUE4.sh -carla-rpc-port={self._place[1]} -RenderOffScreen"
        )
        version = self._ask("get_server_version", _GREETING_SECONDS, seconds, failure)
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
