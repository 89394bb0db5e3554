"""A worker's job for a vector env: make its envs, and answer the caller's requests."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from outpace.tools.vector.doorbell import NOTHING_TO_SAY, READ_IT
from outpace.tools.vector.layout import Layout
from outpace.tools.vector.sharing import random_play
from outpace.tools.vector.worker_envs import Group
from outpace_worker import simulators
from outpace_worker.checks import shared_state
from outpace_worker.envs.compat import close_env
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.errors import UsageError, users_traceback
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import unpack
from outpace_worker.ipc.shared_memory import mapped
from outpace_worker.ipc.waiting import Waiter


def serve(link: Connection) -> None:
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
        kind, payload = link.next()
        if kind == protocol.PROBE:
            link.send(*_attempt(link, partial(_sharing, link), payload))
            return
        link.send(*_attempt(link, make, payload))
        handle, count, workers, worker, mode, may_spin = link.expect(protocol.START)
        first = next(iter(envs.values()))
        build = partial(Layout, first.observation_space, first.action_space, count, workers)
        layout = mapped(handle, build)
        _answer_requests(link, layout, worker, Group(envs, layout, mode), may_spin)


def _sharing(link: Connection, payload: bytes) -> list[str]:
    recipes, seconds = pickle.loads(payload)

    def make(index: int) -> Any:
        packed, args = recipes[index]
        return _make(unpack(packed, "the env"), unpack(args, "the env's arguments"), index)

    close_env(make(0))  # Its imports may create generators, which the test must know of.
    show_life = partial(link.send, protocol.ALIVE)
    return [shared_state.verdict(partial(random_play, make), 0, seconds, False, show_life)]


def _answer_requests(
    link: Connection, layout: Layout, worker: int, group: Group, may_spin: bool
) -> None:
    jobs = {protocol.STEP: group.step, protocol.RESET: group.reset, protocol.CALL: group.apply}
    request = 0

    def hear(timeout: float | None) -> tuple[int, bytes, bool] | None:
        hint = layout.requests.hint(worker, request) if timeout == 0 else READ_IT
        if hint == READ_IT:
            return *link.next(), False
        return (protocol.STEP, bytes([hint]), True) if hint else None

    waiter = Waiter(hear)
    waiter.may_spin = may_spin
    while True:
        request += 1
        kind, payload, is_unread = waiter.wait(None)
        kind, reply = _attempt(link, jobs[kind], payload)
        layout.replies.ring(worker, request, READ_IT if reply else NOTHING_TO_SAY)
        link.send(kind, reply)
        if is_unread:
            link.next()


def _make(target: Any, args: dict[str, Any], index: int) -> Any:
    if simulators.split(target)[0]:
        raise UsageError(
            f"{target} can be given to outpace.train, but a vector env needs a gymnasium.Env. "
            "Give a function that makes one, with the simulator's own wrapper."
        )
    source = EnvSource(target, args)
    try:
        if isinstance(source.registration, EnvSpec):
            # With the wrappers that the user's trainer is used to.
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


def _attempt(
    link: Connection, job: Callable[[bytes], list[Any]], payload: bytes
) -> protocol.Message:
    try:
        result = job(payload)
        kind, reply = protocol.REPORT, link.pack(result) if result else b""
    except Exception as error:
        kind, stack = protocol.FAULT, users_traceback(error)
        try:
            reply = link.pack((error, stack))
            pickle.loads(reply)
        except Exception:  # An exception with arguments of its own may not survive the journey.
            reply = link.pack((RuntimeError(f"{type(error).__name__}: {error}"), stack))
    return kind, reply
