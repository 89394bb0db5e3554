"""The worker process of a vector env: make its envs, and answer the client's requests."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from outpace.tools.vector.layout import VectorLayout
from outpace.tools.vector.sharing import random_play
from outpace.tools.vector.worker_envs import WorkerEnvs
from outpace_worker import simulators
from outpace_worker.checks import shared_state
from outpace_worker.envs.compat import close_env
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.errors import UsageError, users_traceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import unpack
from outpace_worker.ipc.shared_memory import mapped


def serve(connection: Connection) -> None:
    envs: dict[int, Any] = {}

    def close() -> None:
        for env in envs.values():
            close_env(env)

    def make(payload: bytes) -> list[Any]:
        for index, (packed, args) in pickle.loads(payload).items():
            env = _make(unpack(packed, "the env"), unpack(args, "the env's arguments"), index)
            if any(env.unwrapped is other.unwrapped for other in envs.values()):
                raise UsageError("The env function returned the same env twice. Make a new one.")
            envs[index] = env
        return [
            (e.observation_space, e.action_space, e.metadata, e.render_mode) for e in envs.values()
        ]

    with contextlib.ExitStack() as stack:
        stack.callback(close)
        kind, payload = connection.next()
        if kind == protocol.PROBE:
            connection.send(*_run_request(connection, partial(_test_sharing, connection), payload))
            return
        connection.send(*_run_request(connection, make, payload))
        handle, count, mode, connection.waiter.may_spin = connection.expect(protocol.START)
        first = next(iter(envs.values()))
        build = partial(VectorLayout, first.observation_space, first.action_space, count)
        _answer_requests(connection, WorkerEnvs(envs, mapped(handle, build), mode))


def _test_sharing(connection: Connection, payload: bytes) -> list[str]:
    env_specs, seconds = pickle.loads(payload)

    def make(index: int) -> Any:
        packed, args = env_specs[index]
        return _make(unpack(packed, "the env"), unpack(args, "the env's arguments"), index)

    close_env(make(0))  # Its imports may create random generators, which the test must see.
    heartbeat = partial(connection.send, protocol.ALIVE)
    return [shared_state.verdict(partial(random_play, make), 0, seconds, False, heartbeat)]


def _answer_requests(connection: Connection, envs: WorkerEnvs) -> None:
    handlers = {protocol.STEP: envs.step, protocol.RESET: envs.reset, protocol.CALL: envs.apply}
    while True:
        kind, payload = connection.next()
        connection.send(*_run_request(connection, handlers[kind], payload))


def _make(target: Any, args: dict[str, Any], index: int) -> Any:
    if simulators.split(target)[0]:
        raise UsageError(
            f"{target} can be given to outpace.train, but a vector env needs a gymnasium.Env. "
            "Give a function that makes one, with the simulator's own wrapper."
        )
    source = EnvSource(target, args)
    try:
        if isinstance(source.registration, EnvSpec):
            # This adds the wrappers that the user's trainer expects.
            return gymnasium.make(source.registration, **args)
        env = source.make(index, 1, None)
    except Exception as error:
        raise error.__cause__ or error from None
    if not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"The env is a {type(env).__name__}, and a vector env needs a gymnasium.Env. "
            "Wrap a legacy gym env with Shimmy."
        )
    return env


def _run_request(
    connection: Connection, handler: Callable[[bytes], list[Any]], payload: bytes
) -> protocol.Message:
    try:
        result = handler(payload)
        kind, reply = protocol.REPORT, connection.pack(result) if result else b""
    except Exception as error:
        kind, stack = protocol.FAULT, users_traceback(error)
        try:
            reply = connection.pack((error, stack))
            pickle.loads(reply)
        except Exception:  # An exception with arguments of its own may fail to unpickle.
            reply = connection.pack((RuntimeError(f"{type(error).__name__}: {error}"), stack))
    return kind, reply
