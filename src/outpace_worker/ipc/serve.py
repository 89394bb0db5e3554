"""A training worker's start: make one copy, say what it is like, and take the job that follows."""

from __future__ import annotations

import contextlib
import importlib
import pickle
from functools import partial
from typing import Any, Iterator, NamedTuple

from outpace_worker.checks.probe import Probe
from outpace_worker.envs.factory import EnvFactory, Envs, Preprocessing
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.errors import EnvError, Fault, UsageError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection


class EnvConfig(NamedTuple):
    """All that it takes to make a copy."""

    env: Any
    args: dict[str, Any]
    preprocessing: dict[str, Any]  # Only what the user set.
    seed: int
    offset: int = 0  # Added to each copy's number, for copies that come after training's.
    evaluates: bool = False

    def given(self, args: dict[str, Any]) -> EnvConfig:
        return self._replace(args={**self.args, **args})

    def launch(self, first: int = 0) -> EnvFactory:
        source = EnvSource(self.env, self.args)
        steps = Preprocessing.of(self.preprocessing, source.is_atari)
        env_factory = EnvFactory(source, steps, self.seed, self.offset + first)
        if self.evaluates and env_factory.adapter:
            env_factory.adapter.sample_widely()
        return env_factory


def serve(link: Connection) -> None:
    packed, first = link.expect(protocol.OPEN)
    env_config = unpack(packed, "the env and its arguments")
    with contextlib.closing(env_config.launch(first)) as env_factory, link.reporting_faults():
        facts = (
            env_factory.fixed_count,
            env_factory.ticks_together,
            env_factory.is_atari,
            env_factory.resolved_env_args,
        )
        link.tell(protocol.FACTS, (env_factory.spec.to_json(), *facts))
        probe = Probe(env_factory, partial(link.send, protocol.ALIVE))
        kind, payload = link.next()
        while kind == protocol.PROBE:
            with numbered_from(first):
                answer = probe.answer(*pickle.loads(payload))
            link.tell(protocol.ANSWER, (answer, len(env_factory.made)))
            kind, payload = link.next()
        link.send(protocol.ALIVE, protocol.MAKING)
        env_config = env_config._replace(
            preprocessing=env_factory.preprocessing
        )  # A probe may have resized.
        env_config = env_config.given(env_factory.resolved_env_args)
        module, order = pickle.loads(payload)
        importlib.import_module(module).serve(link, env_config, env_factory, order)


def unpack(packed: bytes, what: str) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise UsageError(
            f"Cannot pass {what} between processes: {type(error).__name__}: {error}. "
            "Use plain values and arrays, or code that both sides can import."
        ) from None


def answer_calls(link: Connection, envs: Envs, first: int, payload: bytes) -> None:
    """Replay the calls that a callback has made, and reply to the one that it waits for, if any."""
    number, replayed, asked = pickle.loads(payload)

    def make(packed: bytes) -> list[Any]:
        name, args, kwargs = unpack(packed, "the call's arguments")
        with numbered_from(first):
            return envs.call(name, *args, **kwargs)

    for packed in replayed:
        make(packed)
        link.send(protocol.ALIVE)
    if asked is None:
        return
    try:
        reply = link.pack(make(asked))
    except (EnvError, UsageError) as error:
        reply = link.pack(Fault.of(error))
    except Exception as error:
        problem = f"The call's result cannot leave its worker: {error}. Return plain values."
        reply = link.pack(Fault.of(UsageError(problem)))
    link.tell(protocol.REPLY, (number, first, reply))


@contextlib.contextmanager
def numbered_from(first: int) -> Iterator[None]:
    """Name a copy by its number in the run, not by its place in this worker."""
    try:
        yield
    except EnvError as error:
        if error.instance is not None:
            error.instance += first
        raise
