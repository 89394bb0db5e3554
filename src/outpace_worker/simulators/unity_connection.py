"""Start a Unity player with ML-Agents' client, over a gRPC channel that listens on loopback."""

from __future__ import annotations

import contextlib
import glob
import os
import queue
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

from outpace_worker.errors import UsageError, suggest_file

_OK, _QUIT = 200, 400
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3
_PNG_SIZE_OFFSET = 16
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two runs could share a port, and mix up their players.
    ("grpc.max_receive_message_length", -1),  # The images of many agents exceed the default 4 MB.
    ("grpc.max_send_message_length", -1),
)


class LoopbackChannel:
    """Replaces the client's channel, which listens on every interface and pickles each message."""

    def __init__(self, port: int, timeout: float) -> None:
        """With port 0 the system picks a free one."""
        import grpc
        from mlagents_envs.communicator_objects import unity_message_pb2, unity_to_external_pb2_grpc

        self._message, self._timeout = unity_message_pb2.UnityMessageProto, timeout
        self._incoming: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._server = grpc.server(ThreadPoolExecutor(1), options=_OPTIONS)
        unity_to_external_pb2_grpc.add_UnityToExternalProtoServicer_to_server(self, self._server)
        self.port = 0
        with contextlib.suppress(RuntimeError):  # Older versions return 0.
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        if not self.port:
            raise UsageError(
                f"Port {port} is in use, perhaps by another trainer. End that, or set another "
                "Editor Port in Unity's ML-Agents settings and give it as --env-arg port=N."
            )
        self._server.start()

    def Exchange(self, request: Any, _context: Any) -> Any:  # gRPC requires this name.
        self._incoming.put(request)
        reply = self._outgoing.get()
        if reply.header.status == _QUIT:
            self._outgoing.put(reply)  # Later calls get the same reply.
        return reply

    def initialize(self, inputs: Any, check_player: Callable[[], None]) -> Any:
        handshake = self._receive(check_player).unity_output
        self._send(inputs)
        self._receive(check_player)  # This message is empty. The first reset answers it.
        return handshake

    def exchange(self, inputs: Any, check_player: Callable[[], None]) -> Any:
        self._send(inputs)
        message = self._receive(check_player)
        return message.unity_output if message.header.status == _OK else None

    def close(self) -> None:
        self._outgoing.put(self._message(header={"status": _QUIT}))
        self._server.stop(grace=1)

    def _send(self, inputs: Any) -> None:
        self._outgoing.put(self._message(header={"status": _OK}, unity_input=inputs))

    def _receive(self, check_player: Callable[[], None]) -> Any:
        # Count polls, not clock time, so that a suspended job does not time out when it resumes.
        for _ in range(round(self._timeout / _POLL_SECONDS) + 1):
            with contextlib.suppress(queue.Empty):
                return self._incoming.get(timeout=_POLL_SECONDS)
            check_player()
        raise TimeoutError(f"Unity did not answer within {self._timeout:g} s")


def connect(client_class: type, port: int, timeout: float, **options: Any) -> Any:
    """Start a client. Its `is_png_by_team` says which observations arrive as PNG."""
    from mlagents_envs.exception import UnityException

    class PatchedClient(client_class):  # type: ignore[misc]
        def _get_communicator(self, *_: Any) -> LoopbackChannel:
            channel = LoopbackChannel(port, timeout)
            self._port = channel.port
            return channel

        def _update_behavior_specs(self, output: Any) -> None:
            for brain in output.rl_initialization_output.brain_parameters:
                for agent in output.rl_output.agentInfos[brain.brain_name].value[:1]:
                    _check_channels_first(agent.observations)
                    is_png = [bool(obs.compression_type) for obs in agent.observations]
                    self.is_png_by_team[brain.brain_name] = is_png
            super()._update_behavior_specs(output)

        def _close(self, timeout: int | None = None) -> None:
            if hasattr(self, "_communicator"):
                super()._close(_EXIT_SECONDS if timeout is None else timeout)

        def close(self) -> None:
            self._close()

    unity: Any = PatchedClient.__new__(PatchedClient)
    unity.is_png_by_team = {}
    try:
        unity.__init__(**options)
    except BaseException as error:
        unity._close(0)
        if isinstance(error, (UnityException, TimeoutError)):
            raise _explain_start_error(error, options) from None
        raise
    return unity


def _check_channels_first(observations: Any) -> None:
    """The client can decode a PNG only for a sensor that declares its channels first."""
    for obs in observations:
        if obs.compression_type:
            width, height = struct.unpack_from(">II", obs.compressed_data, _PNG_SIZE_OFFSET)
            shape = tuple(obs.shape)
            if shape[:2] == (height, width) != shape[1:]:
                raise UsageError(
                    f"The player declares an image of shape {shape}, with its channels last, and "
                    "this client needs them first. Build the project with com.unity.ml-agents 3.0 "
                    "or later. For Animal-AI, download player 4.3.0 or later."
                )


def find_player(location: str) -> str:
    """Find a build from its path, with or without the extension, or from its folder."""
    from mlagents_envs.env_utils import validate_environment_path

    builds = glob.glob(os.path.join(glob.escape(location), "*.x86_64"))
    path = builds[0] if len(builds) == 1 else location
    found = validate_environment_path(path) if location else None
    if found is None:
        raise UsageError(
            f"There is no Unity player for this system at {location!r}.{suggest_file(location)} "
            "Give the path of the program that Unity built, such as builds/Game.x86_64."
        )
    if not os.access(found, os.X_OK):
        raise UsageError(f"The Unity player is not executable. Run: chmod +x {found!r}")
    return path


def _explain_start_error(error: Exception, options: dict[str, Any]) -> Exception:
    problem = str(error).splitlines()[0].rstrip(".")
    if "API version" in problem:
        return UsageError(
            f"{problem}. Install the client of the release that the scene was built with, or "
            "upgrade its com.unity.ml-agents package."
        )
    if options["file_name"] is None:
        return ConnectionError(f"{problem}. Press Play sooner, or give --env-arg timeout=SECONDS.")
    display = "" if options["no_graphics"] else "Cameras need a display: try xvfb-run. "
    return ConnectionError(
        f"The Unity player did not start: {problem}. {display}Check that an agent's Behavior Type "
        "is Default, and read the player's log with --env-arg log_folder=DIR."
    )
