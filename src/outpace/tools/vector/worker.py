"""The worker process of a vector env: make its envs, and answer the client's requests."""

from __future__ import annotations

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
from outpace_worker.errors import UsageError, user_traceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import unpack
from outpace_worker.ipc.shared_memory import mapped

PackedEnv = tuple[bytes, bytes]  # What makes the env, and its arguments, both pickled.
EXCEPTION = protocol.INFO  # A reply that holds an env's exception. The worker keeps running.


def serve(connection: Connection) -> None:
    envs: dict[int, Any] = {}

    def make_envs(payload: bytes) -> list[Any]:
        for index, factory in pickle.loads(payload).items():
            env = _make(factory, index)
            if any(env.unwrapped is other.unwrapped for other in envs.values()):
                raise UsageError("The env function returned the same env twice. Make a new one.")
            envs[index] = env
        return [
            (e.observation_space, e.action_space, e.metadata, e.render_mode) for e in envs.values()
        ]

    kind, payload = connection.next()
    if kind == protocol.PROBE:
        with connection.reporting_faults():
            connection.send_object(
                protocol.ANSWER, _test_sharing(connection, *pickle.loads(payload))
            )
        return
    try:
        _reply(connection, make_envs, payload)
        _answer_requests(connection, envs)
    finally:
        for env in envs.values():
            close_env(env)


def _test_sharing(connection: Connection, factories: list[PackedEnv], seconds: float) -> str:
    def make(index: int) -> Any:
        return _make(factories[index], index)

    close_env(make(0))  # Its imports may create random generators, which the test must see.
    heartbeat = partial(connection.send, protocol.ALIVE)
    return shared_state.verdict(partial(random_play, make), 0, seconds, False, heartbeat)


def _answer_requests(connection: Connection, envs: dict[int, Any]) -> None:
    handle, count, mode, connection.waiter.may_spin = connection.expect(protocol.START)
    first = next(iter(envs.values()))
    build = partial(VectorLayout, first.observation_space, first.action_space, count)
    own = WorkerEnvs(envs, mapped(handle, build), mode)
    connection.send(protocol.REPORT)
    handlers = {protocol.STEP: own.step, protocol.RESET: own.reset, protocol.CALL: own.apply}
    while True:
        kind, payload = connection.next()
        _reply(connection, handlers[kind], payload)


def _make(factory: PackedEnv, index: int) -> Any:
    target, args = unpack(factory[0], "the env"), unpack(factory[1], "the env's arguments")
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


def _reply(connection: Connection, handler: Callable[[bytes], list[Any]], payload: bytes) -> None:
    try:
        result = handler(payload)
        kind, reply = protocol.REPORT, connection.pack(result) if result else b""
    except Exception as error:
        kind, stack = EXCEPTION, user_traceback(error)
        try:
            reply = connection.pack((error, stack))
            pickle.loads(reply)
        except Exception:  # An exception with arguments of its own may fail to unpickle.
            reply = connection.pack((RuntimeError(f"{type(error).__name__}: {error}"), stack))
    connection.send(kind, reply)
