"""An env worker's start: make one env instance, describe it, answer probes, and run the job."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
from functools import partial
from typing import Any, Iterator, NamedTuple

from outpace_worker.checks.probe import Probe
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.errors import EnvError, Fault, UsageError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection


class EnvConfig(NamedTuple):
    """Everything that is needed to make an env instance."""

    env: Any
    args: dict[str, Any]
    preprocessing: dict[str, Any]  # Only what the user set.
    seed: int
    offset: int = 0  # Added to each instance's index, where other instances come first.
    evaluates: bool = False
    expert: Any = None
    seeds_every_episode: bool = False  # Then each seed is the `instance_seed` of the one before.

    def with_args(self, args: dict[str, Any]) -> EnvConfig:
        return self._replace(args={**self.args, **args})

    def launch(self, first: int = 0) -> EnvFactory:
        source = EnvSource(self.env, self.args)
        preprocessing = Preprocessing.of(self.preprocessing, source.is_atari)
        env_factory = EnvFactory(source, preprocessing, self.seed, self.offset + first, self.expert)
        env_factory.seeds_every_episode = self.seeds_every_episode
        if self.evaluates and env_factory.adapter:
            env_factory.adapter.prepare_for_evaluation()
        return env_factory


class EnvInfo(NamedTuple):
    """What the first env instance shows. `EnvFactory` explains the fields."""

    pid: int
    spec: dict[str, Any]
    fixed_num_envs: int | None
    steps_as_batch: bool
    is_atari: bool
    resolved_env_args: dict[str, Any]

    @classmethod
    def of(cls, envs: Any) -> EnvInfo:
        others = (getattr(envs, name) for name in cls._fields[2:])
        return cls(os.getpid(), envs.spec.to_json(), *others)


def serve(connection: Connection) -> None:
    packed, first = connection.expect(protocol.OPEN)
    env_config = unpack(packed, "the env and its arguments")
    with contextlib.closing(env_config.launch(first)) as env_factory, connection.reporting_faults():
        connection.send_object(protocol.ENV_INFO, EnvInfo.of(env_factory))
        probe = Probe(env_factory, partial(connection.send, protocol.ALIVE))
        kind, payload = connection.next()
        while kind == protocol.PROBE:
            with numbered_from(first):
                answer = probe.answer(*pickle.loads(payload))
            connection.send_object(protocol.ANSWER, (answer, len(env_factory.made)))
            kind, payload = connection.next()
        connection.send(protocol.ALIVE, protocol.MAKING)
        env_config = env_config.with_args(env_factory.resolved_env_args)
        module, config = pickle.loads(payload)
        importlib.import_module(module).serve(connection, env_config, env_factory, config)


def unpack(packed: bytes, what: str) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise UsageError(
            f"Cannot pass {what} between processes: {type(error).__name__}: {error}. "
            "Use plain values and arrays, or code that both sides can import."
        ) from None


def answer_calls(connection: Connection, envs: Any, first: int, payload: bytes) -> None:
    """Replay a callback's earlier calls on `envs.call`, and reply to any new one."""
    call_id, replayed, new_call = pickle.loads(payload)

    def call(packed: bytes) -> Any:
        name, args, kwargs = unpack(packed, "the call's arguments")
        with numbered_from(first):
            return envs.call(name, *args, **kwargs)

    for packed in replayed:
        call(packed)
        connection.send(protocol.ALIVE)
    if new_call is None:
        return
    try:
        reply = connection.pack(call(new_call))
    except (EnvError, UsageError) as error:
        reply = connection.pack(Fault.of(error))
    except Exception as error:
        problem = f"The call's result cannot leave its worker: {error}. Return plain values."
        reply = connection.pack(Fault.of(UsageError(problem)))
    connection.send_object(protocol.REPLY, (call_id, first, reply))


@contextlib.contextmanager
def numbered_from(first: int) -> Iterator[None]:
    """Make errors name an env instance by its index in the run, not its index in this worker."""
    try:
        yield
    except EnvError as error:
        if error.instance is not None:
            error.instance += first
        raise
